"""`wrap_in_hpu_graph`: one captured graph for each signature of a function's inputs."""

import functools
import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from hpu_tp.emulator import streams
from hpu_tp.emulator.graphs import HPUGraph
from hpu_tp.emulator.steps import get_view_hash, mark_step


class _Captured(NamedTuple):
    graph: HPUGraph
    copied_inputs: dict[int, torch.Tensor]
    outputs: Any


@dataclass
class _GraphCache:
    function: Callable[..., Any]
    asynchronous: bool
    disable_tensor_cache: bool
    dry_run: bool
    max_graphs: int | None
    captured: dict[Hashable, _Captured] = field(default_factory=dict)

    def __call__(self, /, *args: Any, warmup_mode: bool = False, bypass_hpu_graphs: bool = False, **kwargs: Any) -> Any:
        if bypass_hpu_graphs:
            return self.function(*args, **kwargs)
        key = input_hash((args, kwargs)), torch.is_autocast_enabled("hpu")
        also_kept = kwargs.pop("cache_tensors_list", [])
        override = os.environ.get("PT_HPUGRAPH_DISABLE_TENSOR_CACHE")
        frees_tensors = self.disable_tensor_cache if override is None else override == "1"
        inputs = list(get_user_input_tensor_list((args, kwargs), ()))
        if key not in self.captured:
            if len(self.captured) == self.max_graphs:
                return self.function(*args, **kwargs)
            with streams.stream(streams.default_stream()):
                self.captured[key] = self._capture(args, kwargs, inputs, also_kept, frees_tensors)
        elif warmup_mode:
            mark_step()
        else:
            for position, static in self.captured[key].copied_inputs.items():
                static.copy_(inputs[position], non_blocking=True)
            self._replay(self.captured[key].graph, inputs, frees_tensors)
        return self.captured[key].outputs

    def _capture(
        self, args: Any, kwargs: Any, inputs: list[torch.Tensor], also_kept: Any, frees_tensors: bool
    ) -> _Captured:
        graph = HPUGraph()
        dry_run = self.dry_run or frees_tensors
        graph.capture_begin(dry_run=dry_run)
        try:
            if frees_tensors:
                graph.mark_user_inputs(inputs)
            outputs = self.function(*args, **kwargs)
        finally:
            graph.capture_end()
        if frees_tensors:
            graph.mark_user_outputs(list(_tensors_in((also_kept, outputs))))
        if dry_run:
            self._replay(graph, inputs, frees_tensors)
        patched = graph.get_user_input_match_indices()
        return _Captured(graph, {at: tensor for at, tensor in enumerate(inputs) if at not in patched}, outputs)

    def _replay(self, graph: HPUGraph, inputs: list[torch.Tensor], frees_tensors: bool) -> None:
        if frees_tensors:
            graph.replayV3(inputs, self.asynchronous)
        else:
            graph.replay(self.asynchronous)

    def clear_inputs(self) -> None:
        for captured in self.captured.values():
            captured.graph.clear_inputs()


def wrap_in_hpu_graph_func(
    func: Callable[..., Any],
    asynchronous: bool = False,
    disable_tensor_cache: bool = False,
    dry_run: bool = False,
    max_graphs: int | None = None,
) -> Callable[..., Any]:
    return _GraphCache(func, asynchronous, disable_tensor_cache, dry_run, max_graphs)


def wrap_in_hpu_graph(
    module: Any,
    asynchronous: bool = False,
    disable_tensor_cache: bool = False,
    dry_run: bool = False,
    max_graphs: int | None = None,
) -> Any:
    cache = _GraphCache(module.forward, asynchronous, disable_tensor_cache, dry_run, max_graphs)

    @functools.wraps(module.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return cache(*args, **kwargs)

    module.forward = forward
    module.clear_cache = cache.captured.clear
    module.clear_inputs = cache.clear_inputs
    return module


def input_hash(value: Any) -> int:
    """As in the bridge, a tensor counts by its shape and view, and not by its dtype."""
    if isinstance(value, torch.Tensor):
        return hash((value.shape, get_view_hash(value)))
    if isinstance(value, Mapping):
        return input_hash(list(value.items()))
    if isinstance(value, (list, tuple)):
        return hash(tuple(map(input_hash, value)))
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
