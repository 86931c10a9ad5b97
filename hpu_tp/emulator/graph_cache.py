"""`wrap_in_hpu_graph`: one captured graph for each signature of a function's inputs.

This module is `torch.hpu.graphs` itself, so patching one of its functions takes effect as it does in the bridge.
"""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from hpu_tp.emulator import streams
from hpu_tp.emulator.graphs import HPUGraph, graph, is_current_stream_capturing  # noqa: F401
from hpu_tp.emulator.steps import get_view_hash, mark_step
from hpu_tp.emulator.unsupported import missing_attributes

__getattr__ = missing_attributes("habana_frameworks.torch.hpu.graphs")
_HOST_SCALES = (torch.float32, torch.bfloat16)


class CachedParams(NamedTuple):
    graph: HPUGraph
    graph_inputs: dict[int, torch.Tensor]
    """The first call's tensors, by position, into which later calls copy theirs."""
    graph_outputs: Any


def wrapped_hpugraph_forward(
    cache: dict[int, CachedParams],
    stream: streams.Stream,
    orig_fwd: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    disable_tensor_cache: bool,
    asynchronous: bool,
    dry_run: bool,
    max_graphs: int | None,
) -> Any:
    warmup_mode = kwargs.pop("warmup_mode", False)
    if kwargs.pop("bypass_hpu_graphs", False):
        return orig_fwd(*args, **kwargs)
    key = input_hash((args, kwargs))
    also_kept = kwargs.pop("cache_tensors_list", [])
    override = os.environ.get("PT_HPUGRAPH_DISABLE_TENSOR_CACHE")
    frees_tensors = disable_tensor_cache if override is None else override == "1"
    if key not in cache and len(cache) == max_graphs:
        return orig_fwd(*args, **kwargs)
    if key in cache and warmup_mode:
        mark_step()
        return cache[key].graph_outputs
    inputs = get_user_input_tensor_list((args, kwargs), ())
    if key in cache:
        for position, static in cache[key].graph_inputs.items():
            static.copy_(inputs[position], non_blocking=True)
        _replay(cache[key].graph, inputs, frees_tensors, asynchronous)
        return cache[key].graph_outputs
    with streams.stream(stream):
        captured = HPUGraph()
        captured.capture_begin(dry_run=dry_run or frees_tensors)
        try:
            if frees_tensors:
                captured.mark_user_inputs(inputs)
            outputs = orig_fwd(*args, **kwargs)
        finally:
            captured.capture_end()
        if frees_tensors:
            captured.mark_user_outputs(list(_tensors_in((also_kept, outputs))))
        if dry_run or frees_tensors:
            _replay(captured, inputs, frees_tensors, asynchronous)
        patched = captured.get_user_input_match_indices()
        copied = {position: tensor for position, tensor in enumerate(inputs) if position not in patched}
        cache[key] = CachedParams(captured, copied, outputs)
    return outputs


def _replay(captured: HPUGraph, inputs: tuple[torch.Tensor, ...], frees_tensors: bool, asynchronous: bool) -> None:
    if frees_tensors:
        captured.replayV3(inputs, asynchronous)
    elif any(tensor.is_cpu and tensor.dtype in _HOST_SCALES and not tensor.dim() for tensor in inputs):
        captured.replay_with_inputs(inputs, asynchronous)  # As releases after 1.19 do.
    else:
        captured.replay(asynchronous)


def _caching(cache: dict[int, CachedParams], function: Callable[..., Any], *options: Any) -> Callable[..., Any]:
    def forward(*args: Any, **kwargs: Any) -> Any:
        return wrapped_hpugraph_forward(cache, streams.default_stream(), function, args, kwargs, *options)

    return forward


def wrap_in_hpu_graph_func(
    func: Callable[..., Any],
    asynchronous: bool = False,
    disable_tensor_cache: bool = False,
    dry_run: bool = False,
    max_graphs: int | None = None,
) -> Callable[..., Any]:
    return _caching({}, func, disable_tensor_cache, asynchronous, dry_run, max_graphs)


def wrap_in_hpu_graph(
    module: Any,
    asynchronous: bool = False,
    disable_tensor_cache: bool = False,
    dry_run: bool = False,
    max_graphs: int | None = None,
) -> Any:
    """As in the bridge, this puts the module in a reference cycle, so only the collector frees its graphs."""
    cache: dict[int, CachedParams] = {}

    def clear_inputs() -> None:
        for cached in cache.values():
            cached.graph.clear_inputs()

    forward = _caching(cache, module.forward, disable_tensor_cache, asynchronous, dry_run, max_graphs)
    module.forward = functools.wraps(module.forward)(forward)
    module.clear_cache, module.clear_inputs = cache.clear, clear_inputs
    return module


def input_hash(value: Any) -> int:
    """As in the bridge, a tensor counts by its shape and view, and not by its dtype."""
    if isinstance(value, torch.Tensor):
        return hash((value.shape, get_view_hash(value), torch.is_autocast_enabled("hpu")))
    if isinstance(value, Mapping):
        return input_hash(list(value.items()))
    if isinstance(value, (list, tuple)):
        return hash((*map(input_hash, value), torch.is_autocast_enabled("hpu")))
    return hash(value)


def get_user_input_tensor_list(value: Any, found: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    """`found`, and then the tensors in `value`."""
    if isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            found = get_user_input_tensor_list(item, found)
    return (*found, value) if isinstance(value, torch.Tensor) else found


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)
    elif hasattr(value, "__dict__") and not isinstance(value, type):
        yield from _tensors_in(vars(value))
