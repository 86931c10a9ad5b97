"""The execution mode."""

from hpu_tp.emulator.steps import is_lazy
