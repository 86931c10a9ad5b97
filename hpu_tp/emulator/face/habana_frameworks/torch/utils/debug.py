"""The bridge's C++ side: its flags and its cache of recipes."""

from hpu_tp.emulator.device import DEVICE
from hpu_tp.emulator.steps import is_enabled_lazy_collectives as _is_enabled_lazy_collectives
from hpu_tp.emulator.unsupported import missing_attributes

__getattr__ = missing_attributes(__name__)

_bridge_cleanup = DEVICE.forget_recipes
