"""Steps."""

from hpu_tp.emulator.steps import add_step_closure, mark_step
