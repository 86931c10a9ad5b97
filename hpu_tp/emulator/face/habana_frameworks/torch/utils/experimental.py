"""The device's generation, which transformers asks for."""

import enum

from hpu_tp.emulator.device import DEVICE

from .. import hpu


class synDeviceType(enum.IntEnum):
    synDeviceGaudi = 2
    synDeviceGaudi2 = 4
    synDeviceGaudi3 = 5


def _get_device_type() -> synDeviceType:
    return synDeviceType[f"synDeviceGaudi{DEVICE.flags.generation}"]
