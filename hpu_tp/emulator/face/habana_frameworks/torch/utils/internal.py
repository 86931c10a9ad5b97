"""The execution mode."""

from hpu_tp.emulator.steps import is_lazy
from hpu_tp.emulator.unsupported import missing_attributes

__getattr__ = missing_attributes(__name__)
