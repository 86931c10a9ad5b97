"""The module that is also `torch.hpu`."""

import contextlib
import os
from collections.abc import Iterator

import torch

from hpu_tp.emulator.device import DEVICE
from hpu_tp.emulator.graphs import (
    HPUGraph,
    graph,
    is_current_stream_capturing,
    wrap_in_hpu_graph,
    wrap_in_hpu_graph_func,
)
from hpu_tp.emulator.streams import Event, Stream, current_stream, default_stream, set_stream, stream, synchronize

from ..core.quantization import tune_compiler
from . import graphs, metrics
from .memory import max_memory_allocated, mem_get_info, memory_allocated, memory_stats, reset_peak_memory_stats
from .metrics import metric_global, metric_localcontext
from .random import get_rng_state, initial_seed, manual_seed, manual_seed_all, set_rng_state

disable_dynamic_shape = enable_inference_mode = disable_inference_mode = enable_recompute_sdp = tune_compiler
enable_quantization = disable_quantization = setDeterministic = tune_compiler
_initialized = True  # Without it, torch's activation checkpoints don't restore the device's random numbers.


def _is_in_bad_fork() -> bool:
    return False


@contextlib.contextmanager
def sdp_kernel(enable_recompute: bool = True) -> Iterator[None]:
    """Whether attention recomputes in the backward pass changes no value either."""
    yield


def is_available() -> bool:
    return True


is_initialized = is_available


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
