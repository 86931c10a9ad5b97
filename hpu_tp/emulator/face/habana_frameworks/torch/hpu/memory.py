"""Memory statistics."""

from hpu_tp.emulator.properties import (
    max_memory_allocated,
    mem_get_info,
    memory_allocated,
    memory_stats,
    reset_peak_memory_stats,
)
from hpu_tp.emulator.unsupported import missing_attributes

__getattr__ = missing_attributes(__name__)
