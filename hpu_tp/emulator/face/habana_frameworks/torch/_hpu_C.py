"""The bridge's private bindings."""

from hpu_tp.emulator.steps import get_view_hash
