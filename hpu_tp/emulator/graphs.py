"""HPU graphs: a capture keeps each launch, and a replay submits them all again."""

import contextlib
import gc
from collections.abc import Iterator, Sequence

import torch

from hpu_tp.emulator import COUNTS, streams
from hpu_tp.emulator.device import DEVICE, Capture
from hpu_tp.emulator.handles import lazy_of
from hpu_tp.emulator.launch import Launch
from hpu_tp.emulator.memory import Buffer, LazyTensor, OnHost
from hpu_tp.emulator.unsupported import NotEmulatedError


class HPUGraph:
    def __init__(self) -> None:
        self._capture: Capture | None = None
        self._forget()

    def reset(self) -> None:
        """As in the bridge, this ends whichever capture is in progress. Its dry run goes on until `capture_end`."""
        self._forget()
        DEVICE.capture = None

    def __del__(self) -> None:
        self.reset()

    def _forget(self) -> None:
        self._launches: list[Launch] = []
        self._input_shapes: list[tuple[int, ...]] = []
        self._inputs: dict[int, Buffer] = {}
        self._freed: set[Buffer] = set()
        self._spared: set[Buffer] = set()

    def capture_begin(self, dry_run: bool = False) -> None:
        if DEVICE.flags.lazy_mode == 0:
            raise NotEmulatedError("an HPU graph with PT_HPU_LAZY_MODE=0")
        if DEVICE.capture is not None:
            raise RuntimeError("an HPU graph is already being captured: captures cannot nest")
        DEVICE.step()
        self._forget()
        COUNTS["captures"] += 1
        DEVICE.capture = self._capture = Capture()
        DEVICE.dry_run = dry_run

    def capture_end(self) -> None:
        capture, self._capture = self._capture, None
        if capture is None:
            return
        try:
            DEVICE.step()
        finally:
            DEVICE.capture, DEVICE.dry_run = None, False
        self._launches = capture.launches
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
        self._replay_on(tlistI)

    def replay_with_inputs(self, tlistI: Sequence[torch.Tensor], asynchronous: bool = False) -> None:
        self._replay_on(tlistI)

    def _replay_on(self, tensors: Sequence[torch.Tensor]) -> None:
        shapes = [tuple(tensor.shape) for tensor in tensors]
        if self._input_shapes and shapes != self._input_shapes:
            raise RuntimeError(f"this HPU graph was captured for inputs of shapes {self._input_shapes}, not {shapes}")
        self._replay([(buffer, lazy_of(tensors[position])) for position, buffer in self._inputs.items()])

    def _replay(self, inputs: list[tuple[Buffer, LazyTensor]]) -> None:
        if DEVICE.capture is not None:
            raise RuntimeError("an HPU graph cannot be replayed during a capture")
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
        """Whatever else the graph computes loses its memory after each replay."""
        kept = {lazy_of(tensor).root.buffer for tensor in static_tlist if not tensor.is_cpu}
        computed = {buffer for launch in self._launches for buffer in launch.results} - kept
        self._spared = {buffer for launch in self._launches for buffer in launch.overwrites - launch.results} - kept
        self._freed = computed - self._spared
        _free(self._freed)

    def clear_inputs(self) -> None:
        """Frees what the graph updates in place and does not return, such as a KV cache."""
        _free(self._spared)


def _free(buffers: set[Buffer]) -> None:
    for buffer in buffers:
        buffer.data = None


@contextlib.contextmanager
def _patched_addresses(inputs: list[tuple[Buffer, LazyTensor]]) -> Iterator[None]:
    for buffer, given in inputs:
        if given.base is not None or (given.shape, given.dtype) != (buffer.shape, buffer.dtype):
            raise NotEmulatedError("replaying an HPU graph on a view, or on an input of another shape or dtype,")
    DEVICE.in_flight.wait_for([given.buffer for _, given in inputs])
    with OnHost():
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
