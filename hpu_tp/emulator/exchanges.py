"""What each collective does to memory. Reductions go in rank order, so every rank gets the same bits."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from hpu_tp.emulator.memory import poison
from hpu_tp.emulator.transport import GlooWire, from_bytes, to_bytes
from hpu_tp.errors import HpuTpError

Finish = Callable[[], None]
REDUCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
}


@dataclass(frozen=True)
class Exchange:
    """`peer` is the root or the other end. An `undefined` exchange takes place, but its result is poison.

    An all_to_all sends `source_splits` rows to each rank, and has room for `expected` elements from each.
    """

    transport: GlooWire
    kind: str
    reduction: str = ""
    peer: int = 0
    tag: int = 0
    source_splits: tuple[int, ...] = ()
    expected: tuple[int, ...] = field(default=(), compare=False)
    undefined: bool = False

    @property
    def is_point_to_point(self) -> bool:
        return self.kind in ("send", "recv")

    def start(self, source: torch.Tensor, target: torch.Tensor) -> Finish:
        if not source.numel() and not self.source_splits:  # The bridge skips it on this rank alone.
            return _finished
        if self.kind == "send":
            return self.transport.send(f"a transfer of {source.nbytes} bytes", to_bytes(source), self.peer, self.tag)
        if self.kind == "recv":
            arrival = self.transport.receive(f"a transfer of {target.nbytes} bytes", self.peer, self.tag, target.nbytes)
            return lambda: _store(target, from_bytes(arrival(), target.dtype))
        received = self.transport.swap(self._label(source), self._parts(source))
        arrived = tuple(len(payload) // target.itemsize for payload in received)
        if self.expected and arrived != self.expected:
            raise HpuTpError(f"the ranks disagree: all_to_all brought {arrived} elements in place of {self.expected}")
        if self.undefined:
            poison(target)
        elif self.kind == "reduce" and self.transport.rank != self.peer:
            pass
        elif self.reduction:
            terms = [from_bytes(payload, source.dtype) for payload in received]
            _store(target, functools.reduce(REDUCTIONS[self.reduction], terms))
        else:
            _store(target, from_bytes(b"".join(received), target.dtype))
        return _finished

    def _label(self, source: torch.Tensor) -> str:
        if self.kind == "all_to_all":
            return f"all_to_all of {source.dtype}"
        root = f" with root {self.peer}" if self.kind in ("broadcast", "reduce") else ""
        size = f"{source.numel()} x {source.dtype} ({self.reduction})" if self.reduction else f"{source.nbytes} bytes"
        return f"{self.kind} of {size}{root}"

    def _parts(self, source: torch.Tensor) -> Sequence[bytes]:
        size = self.transport.size
        if self.kind == "broadcast" and self.transport.rank != self.peer:
            return [b""] * size
        payload = to_bytes(source)
        if self.kind not in ("reduce_scatter", "all_to_all"):
            return [payload] * size
        row_bytes = math.prod(source.shape[1:]) * source.itemsize
        lengths = [rows * row_bytes for rows in self.source_splits] or [len(payload) // size] * size
        return [payload[start:end] for start, end in itertools.pairwise([0, *itertools.accumulate(lengths)])]


def _store(target: torch.Tensor, values: torch.Tensor) -> None:
    if values.numel() != target.numel():
        raise HpuTpError(f"the ranks disagree: {values.numel()} elements arrived for an output of {target.numel()}")
    target.copy_(values.view(target.shape))


def _finished() -> None:
    pass
