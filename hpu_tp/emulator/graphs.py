"""HPU graphs: a capture keeps each launch, and a replay submits them all again.

This module is `torch.hpu.graphs` itself, so patching one of its functions takes effect as it does in the bridge.
"""

import contextlib
import functools
import gc
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hpu_tp.emulator import COUNTS, copies, streams
from hpu_tp.emulator.device import DEVICE, get_view_hash
from hpu_tp.emulator.launch import GraphLaunch
from hpu_tp.emulator.memory import DeviceBuffer, on_host
from hpu_tp.emulator.tensors import LazyTensor, lazy_of
from hpu_tp.emulator.unsupported import NotEmulatedError

_HOST_SCALES = (torch.float32, torch.bfloat16)


class HPUGraph:
    def __init__(self) -> None:
        self._capture: list[GraphLaunch] | None = None
        self._forget()

    def reset(self) -> None:
        """As in the bridge, this ends whichever capture is in progress. Its dry run goes on until `capture_end`."""
        self._forget()
        DEVICE.capture = None

    def __del__(self) -> None:
        self.reset()

    def _forget(self) -> None:
        self._launches: list[GraphLaunch] = []
        self._input_shapes: list[tuple[int, ...]] = []
        self._inputs: dict[int, DeviceBuffer] = {}
        self._freed: set[DeviceBuffer] = set()
        self._spared: set[DeviceBuffer] = set()

    def capture_begin(self, dry_run: bool = False) -> None:
        if DEVICE.flags.lazy_mode == 0:
            raise NotEmulatedError("an HPU graph with PT_HPU_LAZY_MODE=0")
        if DEVICE.capture is not None:
            raise RuntimeError("an HPU graph is already being captured: captures cannot nest")
        DEVICE.step()
        self._forget()
        COUNTS["captures"] += 1
        DEVICE.capture = self._capture = []
        DEVICE.dry_run = dry_run

    def capture_end(self) -> None:
        capture, self._capture = self._capture, None
        if capture is None:
            return
        try:
            DEVICE.step()
        finally:
            DEVICE.capture, DEVICE.dry_run = None, False
        self._launches = capture
        self._inputs = {
            position: buffer
            for position, buffer in self._inputs.items()
            if any(buffer in launch.operands for launch in self._launches)
        }

    def replay(self, asynchronous: bool = False) -> None:
        self._replay([])

    def replayV2(
        self, static_tlist: Sequence[torch.Tensor], tlist: Sequence[torch.Tensor], asynchronous: bool = False
    ) -> None:
        pairs = zip(map(lazy_of, static_tlist), map(lazy_of, tlist), strict=True)
        self._replay([(static.root.buffer, given) for static, given in pairs])

    def replayV3(self, tlistI: Sequence[torch.Tensor], asynchronous: bool = False) -> None:
        shapes = [tuple(tensor.shape) for tensor in tlistI]
        if self._input_shapes and shapes != self._input_shapes:
            raise RuntimeError(f"this HPU graph was captured for inputs of shapes {self._input_shapes}, not {shapes}")
        self._replay([(buffer, lazy_of(tlistI[position])) for position, buffer in self._inputs.items()])

    replay_with_inputs = replayV3

    def _replay(self, inputs: list[tuple[DeviceBuffer, LazyTensor]]) -> None:
        if DEVICE.capture is not None:
            raise RuntimeError("an HPU graph cannot be replayed during a capture")
        DEVICE.step()
        for index, (buffer, given) in enumerate(inputs):
            if given.base is not None:  # The bridge gives a view memory of its own, in a launch of its own.
                inputs[index] = buffer, copies.converted(given, given.dtype)
                DEVICE.step()
        COUNTS["replays"] += 1
        with _patched_addresses(inputs):
            for launch in self._launches:
                DEVICE.submit(launch)
        _free(self._freed)

    def mark_user_inputs(self, static_tlist: Sequence[torch.Tensor]) -> None:
        if self._capture is None:
            raise RuntimeError("mark_user_inputs must be called during the capture")
        self._input_shapes = [tuple(tensor.shape) for tensor in static_tlist]
        on_device = {position: lazy_of(tensor) for position, tensor in enumerate(static_tlist) if not tensor.is_cpu}
        self._inputs = {position: lazy.buffer for position, lazy in on_device.items() if lazy.base is None}

    def get_user_input_match_indices(self) -> set[int]:
        return set(self._inputs)

    def mark_user_outputs(self, static_tlist: Sequence[torch.Tensor]) -> None:
        """Whatever else the graph computes loses its memory after each replay, even if a later launch updates it."""
        kept = {lazy_of(tensor).root.buffer for tensor in static_tlist if not tensor.is_cpu}
        self._freed = {buffer for launch in self._launches for buffer in launch.results} - kept
        self._spared = {buffer for launch in self._launches for buffer in launch.overwrites} - kept - self._freed
        _free(self._freed)

    def clear_inputs(self) -> None:
        """Frees what the graph updates in place and does not return, such as a KV cache."""
        _free(self._spared)


def _free(buffers: set[DeviceBuffer]) -> None:
    for buffer in buffers:
        buffer.data = None


@contextlib.contextmanager
def _patched_addresses(inputs: list[tuple[DeviceBuffer, LazyTensor]]) -> Iterator[None]:
    for buffer, given in inputs:
        if (given.shape, given.dtype) != (buffer.shape, buffer.dtype):
            raise NotEmulatedError("replaying an HPU graph on an input of another shape or dtype")
    DEVICE.in_flight.wait_for([given.buffer for _, given in inputs])
    with on_host():
        own = [buffer.contents() for buffer, _ in inputs]
        patched = [given.buffer.contents() for _, given in inputs]
    for (buffer, _), data in zip(inputs, patched, strict=True):
        buffer.data = data
    try:
        yield
    finally:
        for (buffer, _), data in zip(inputs, own, strict=True):
            buffer.data = data


@contextlib.contextmanager
def graph(hpu_graph: HPUGraph, stream: streams.Stream | None = None, dry_run: bool = False) -> Iterator[None]:
    stream = stream or streams.Stream()
    streams.synchronize()
    gc.collect()
    with streams.stream(stream):
        hpu_graph.capture_begin(dry_run)
        stream.is_capture = True
        try:
            yield
        finally:
            stream.is_capture = False
            hpu_graph.capture_end()


def is_current_stream_capturing() -> bool:
    """False inside `wrap_in_hpu_graph`, as in the bridge."""
    return streams.current_stream().is_capture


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
        DEVICE.mark_step()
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
