"""The device's generation, and addresses."""

import enum

import torch

from hpu_tp.emulator.device import DEVICE
from hpu_tp.emulator.memory import OnHost, resolve
from hpu_tp.emulator.tensors import lazy_of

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


def _data_ptr(tensor: torch.Tensor) -> int:
    """vllm-gaudi makes this the `data_ptr` of every tensor on the device."""
    lazy = lazy_of(tensor)
    if lazy.root.node is not None:
        DEVICE.step()
    with OnHost():
        return resolve(lazy.operand).data_ptr()
