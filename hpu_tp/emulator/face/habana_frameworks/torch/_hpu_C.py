"""The bridge's private bindings."""

from hpu_tp.emulator.device import get_view_hash
