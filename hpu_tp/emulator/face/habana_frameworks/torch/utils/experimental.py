"""The device's generation."""

import enum

from hpu_tp.emulator.device import DEVICE

from .. import hpu
from ..core.quantization import tune_compiler

_is_available = hpu.is_available
_set_is_dynamic_quantization = tune_compiler


class synDeviceType(enum.IntEnum):
    synDeviceGaudi = 2
    synDeviceGaudi2 = 4
    synDeviceGaudi3 = 5


def _get_device_type() -> synDeviceType:
    return synDeviceType[f"synDeviceGaudi{DEVICE.flags.generation}"]
