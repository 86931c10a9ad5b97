"""The execution mode."""

from hpu_tp.emulator.device import DEVICE


def is_lazy() -> bool:
    return DEVICE.flags.lazy_mode != 0
