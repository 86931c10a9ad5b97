"""Steps."""

from hpu_tp.emulator.steps import add_step_closure, mark_step
from hpu_tp.emulator.unsupported import missing_attributes

__all__ = ["add_step_closure", "mark_step"]
__getattr__ = missing_attributes(__name__)
