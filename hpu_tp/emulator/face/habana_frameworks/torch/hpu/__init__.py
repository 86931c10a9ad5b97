"""The module that is also `torch.hpu`."""

from hpu_tp.emulator.graphs import (
    HPUGraph,
    graph,
    is_current_stream_capturing,
    wrap_in_hpu_graph,
    wrap_in_hpu_graph_func,
)
from hpu_tp.emulator.metrics import MetricNotFound, metric_global, metric_localcontext, metrics_dump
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
    sdp_kernel,
    set_device,
    tune_compiler,
)
from hpu_tp.emulator.properties import is_available as is_initialized
from hpu_tp.emulator.rng import get_rng_state, initial_seed, manual_seed, set_rng_state
from hpu_tp.emulator.rng import manual_seed as manual_seed_all
from hpu_tp.emulator.streams import Event, Stream, current_stream, default_stream, set_stream, stream, synchronize
from hpu_tp.emulator.training_graphs import ModuleCacher, TensorPacker, make_graphed_callables
from hpu_tp.emulator.unsupported import missing_attributes

from . import graphs, memory, metrics, random

__getattr__ = missing_attributes(__name__)
disable_dynamic_shape = enable_inference_mode = disable_inference_mode = enable_recompute_sdp = tune_compiler
enable_quantization = disable_quantization = setDeterministic = tune_compiler
enable_const_section_serialization = disable_const_section_serialization = tune_compiler
_initialized = True  # Without it, torch's activation checkpoints don't restore the device's random numbers.


def _is_in_bad_fork() -> bool:
    return False
