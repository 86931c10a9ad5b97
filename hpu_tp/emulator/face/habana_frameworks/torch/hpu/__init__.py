"""The module that is also `torch.hpu`."""

from hpu_tp.emulator.graph_cache import wrap_in_hpu_graph, wrap_in_hpu_graph_func
from hpu_tp.emulator.graphs import HPUGraph, graph, is_current_stream_capturing
from hpu_tp.emulator.properties import (
    current_device,
    device,
    device_count,
    get_amp_supported_dtype,
    get_autocast_hpu_dtype,
    get_device_name,
    init,
    is_autocast_hpu_enabled,
    is_available,
    is_bf16_supported,
    max_memory_allocated,
    mem_get_info,
    memory_allocated,
    memory_stats,
    reset_peak_memory_stats,
    set_device,
)
from hpu_tp.emulator.properties import is_available as is_initialized
from hpu_tp.emulator.rng import get_rng_state, initial_seed, manual_seed, set_rng_state
from hpu_tp.emulator.rng import manual_seed as manual_seed_all
from hpu_tp.emulator.streams import Event, Stream, current_stream, default_stream, set_stream, stream, synchronize
from hpu_tp.emulator.unsupported import missing_attributes

from . import graphs, memory, metrics, random

__all__ = [
    "Event",
    "HPUGraph",
    "Stream",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "get_amp_supported_dtype",
    "get_autocast_hpu_dtype",
    "get_device_name",
    "get_rng_state",
    "graph",
    "graphs",
    "init",
    "initial_seed",
    "is_autocast_hpu_enabled",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "mem_get_info",
    "memory",
    "memory_allocated",
    "memory_stats",
    "metrics",
    "random",
    "reset_peak_memory_stats",
    "set_device",
    "set_rng_state",
    "set_stream",
    "stream",
    "synchronize",
    "wrap_in_hpu_graph",
    "wrap_in_hpu_graph_func",
]
__getattr__ = missing_attributes(__name__)
_initialized = True  # Without it, torch's activation checkpoints don't restore the device's random numbers.


def _is_in_bad_fork() -> bool:
    return False
