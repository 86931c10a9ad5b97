"""Steps, and the switches for inference."""

from hpu_tp.emulator.device import DEVICE

from .quantization import *  # noqa: F403


def mark_step(device_str: str = "", sync: bool = False) -> None:
    if DEVICE.flags.lazy_mode:
        DEVICE.mark_step()
