"""The bridge's private bindings."""

from hpu_tp.emulator.steps import get_view_hash
from hpu_tp.emulator.unsupported import missing_attributes

__getattr__ = missing_attributes(__name__)
