"""Adds the private parts of the bridge that runners and their quantizers use, and the injection of faults."""

import importlib
import sys
from pathlib import Path
from typing import Any

import emulated_faults  # noqa: F401
import emulated_quantizers  # noqa: F401
import torch

from hpu_tp.emulator.device import DEVICE
from hpu_tp.emulator.memory import on_host, resolve
from hpu_tp.emulator.tensors import lazy_of

_FACE = Path(__file__).with_name("face")


def extend_face() -> None:
    package: Any = sys.modules["habana_frameworks.torch"]
    package.__path__.append(str(_FACE))
    package.core.__path__.append(str(_FACE / "core"))
    importlib.import_module("habana_frameworks.torch.internal.bridge_config")
    experimental = package.utils.experimental
    experimental._data_ptr = _data_ptr
    experimental._is_available = package.hpu.is_available
    experimental._set_is_dynamic_quantization = package.core.tune_compiler


def _data_ptr(tensor: torch.Tensor) -> int:
    """vllm-gaudi makes this the `data_ptr` of every tensor on the device."""
    lazy = lazy_of(tensor)
    if lazy.root.node is not None:
        DEVICE.step()
    with on_host():
        return resolve(lazy.operand).data_ptr()
