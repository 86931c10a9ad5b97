"""Memory statistics."""

import os

from hpu_tp.emulator.flags import free_bytes
from hpu_tp.emulator.memory import BUFFERS

_peak = [0]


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
