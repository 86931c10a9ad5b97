"""Steps."""

from hpu_tp.emulator.steps import add_step_closure, mark_step
from hpu_tp.emulator.unsupported import missing_attributes

__getattr__ = missing_attributes(__name__)

_mark_step_if_lazy = mark_step
