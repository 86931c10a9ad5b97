"""What `torch.hpu` says about the device and its memory."""

import contextlib
import gc
import math
import os
from collections.abc import Iterator

import torch

from hpu_tp.emulator.memory import Buffer

_peak = [0]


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
    return "GAUDI2 (emulated)"


def is_bf16_supported() -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def is_autocast_hpu_enabled() -> bool:
    return torch.is_autocast_enabled("hpu")


def get_autocast_hpu_dtype() -> torch.dtype:
    return torch.get_autocast_dtype("hpu")


def memory_allocated(device: object = None) -> int:
    """The bytes of the buffers that hold values now. It searches the heap, so that operators pay nothing for it."""
    buffers = [item for item in gc.get_objects() if type(item) is Buffer and item.data is not None]
    in_use = sum(math.prod(buffer.shape) * buffer.dtype.itemsize for buffer in buffers)
    _peak[0] = max(_peak[0], in_use)
    return in_use


def max_memory_allocated(device: object = None) -> int:
    """The highest of the readings taken so far."""
    memory_allocated()
    return _peak[0]


def reset_peak_memory_stats(device: object = None) -> None:
    _peak[0] = 0


def mem_get_info(device: object = None) -> tuple[int, int]:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return total - memory_allocated(), total


def memory_stats(device: object = None) -> dict[str, int]:
    free, total = mem_get_info()
    return {"Limit": total, "InUse": total - free, "MaxInUse": _peak[0]}
