"""What `torch.hpu` says about the device and its memory."""

import contextlib
import enum
import os
from collections.abc import Iterator

import torch

from hpu_tp.emulator.device import DEVICE
from hpu_tp.emulator.flags import free_bytes
from hpu_tp.emulator.memory import BUFFERS, OnHost, resolve
from hpu_tp.emulator.tensors import lazy_of

_peak = [0]


class synDeviceType(enum.IntEnum):
    synDeviceGaudi = 2
    synDeviceGaudi2 = 4
    synDeviceGaudi3 = 5


def _get_device_type() -> synDeviceType:
    return synDeviceType[f"synDeviceGaudi{DEVICE.flags.generation}"]


def _data_ptr(tensor: torch.Tensor) -> int:
    lazy = lazy_of(tensor)
    if lazy.root.node is not None:
        DEVICE.step()
    with OnHost():
        return resolve(lazy.operand).data_ptr()


def tune_compiler(*args: object, **options: object) -> None:
    """Stands for the switches that only Intel's graph compiler reads. They change no value and no launch."""


@contextlib.contextmanager
def sdp_kernel(enable_recompute: bool = True) -> Iterator[None]:
    """Whether attention recomputes in the backward pass changes no value either."""
    yield


def is_available() -> bool:
    return True


def init() -> None:
    """The device is ready from the import on."""


def device_count() -> int:
    """One for each rank of this host, and no fewer than a Gaudi server has."""
    return max(8, int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def current_device() -> int:
    return 0


def set_device(device: object) -> None:
    """As on a Gaudi, a process has one device, and its tensors are on hpu:0."""


@contextlib.contextmanager
def device(device: object) -> Iterator[None]:
    yield


def get_device_name(device: object = None) -> str:
    return f"GAUDI{DEVICE.flags.generation} (emulated)"


def is_bf16_supported() -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def is_autocast_hpu_enabled() -> bool:
    return torch.is_autocast_enabled("hpu")


def get_autocast_hpu_dtype() -> torch.dtype:
    return torch.get_autocast_dtype("hpu")


def memory_allocated(device: object = None) -> int:
    """The bytes of the buffers that hold values now."""
    in_use = sum(buffer.data.nbytes for buffer in list(BUFFERS) if buffer.data is not None)
    _peak[0] = max(_peak[0], in_use)
    return in_use


def max_memory_allocated(device: object = None) -> int:
    """The highest of the readings taken so far."""
    memory_allocated()
    return _peak[0]


def reset_peak_memory_stats(device: object = None) -> None:
    _peak[0] = 0


def mem_get_info(device: object = None) -> tuple[int, int]:
    """The host's memory, or less if HPU_EMULATOR_FREE_MIB limits what counts as free."""
    in_use = memory_allocated()
    free = int(min(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") - in_use, free_bytes(os.environ)))
    return free, free + in_use


def memory_stats(device: object = None) -> dict[str, int]:
    free, total = mem_get_info()
    return {"Limit": total, "InUse": total - free, "MaxInUse": _peak[0]}
