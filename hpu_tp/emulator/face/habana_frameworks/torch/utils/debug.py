"""The flags as the bridge's C++ side reads them."""

from hpu_tp.emulator.steps import is_enabled_lazy_collectives as _is_enabled_lazy_collectives
from hpu_tp.emulator.unsupported import missing_attributes

__all__ = ["_is_enabled_lazy_collectives"]
__getattr__ = missing_attributes(__name__)
