"""Turns callers' tensors into operands that a collective can take, making the breaks that the mode asks for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hpu_tp import bridge
from hpu_tp.collectives.breaks import Breaks, without_autocast
from hpu_tp.errors import InputError


class Operands:
    """`breaks` is None where there are none to manage."""

    def __init__(self, breaks: Breaks | None) -> None:
        self._breaks = breaks

    def are_deferred(self, x: Tensor) -> bool:
        """Whether a collective on `x` waits for the next break, and so can share its launch."""
        return self._breaks is not None and not x.is_cpu

    def writable(self, x: Tensor, sends_layout: bool = False) -> Tensor:
        if self._breaks is None or x.is_cpu:
            return x.contiguous()
        return self._breaks.before_writing(x, sends_layout)

    def readable(self, x: Tensor) -> Tensor:
        if self._breaks is None or x.is_cpu:
            return x.contiguous().view(-1)
        return self._breaks.before_reading(x)

    def readable_together(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Flat tensors for collectives that share a launch, after one break at most, which the largest decides.

        On a lazy device each is a copy that nothing else reads, because a view operand would end the launch.
        """
        largest = max(range(len(tensors)), key=lambda index: tensors[index].nbytes)
        first = self.readable(tensors[largest])
        if self.are_deferred(first) and bridge.is_view(first):
            first = self.isolated(first)
        return [first if index == largest else self.isolated(x) for index, x in enumerate(tensors)]

    def after_break(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The tensors, flat, after the one break at most that they need. For callers that will cut or join them."""
        largest = max(range(len(tensors)), key=lambda index: tensors[index].nbytes)
        first = self.readable(tensors[largest])
        return [first if index == largest else x.reshape(-1) for index, x in enumerate(tensors)]

    def isolated(self, x: Tensor) -> Tensor:
        """A flat tensor that can join any launch. It may be `x`'s own memory where nothing is deferred."""
        if self._breaks is None or x.is_cpu:
            return x.contiguous().view(-1)
        return self._breaks.isolated(x)


def joined(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Autocast would make `cat` promote, or refuse, a 16-bit type other than its own."""
    if len(tensors) == 1:
        return tensors[0]
    with without_autocast():
        return torch.cat(list(tensors), dim)


def concatenated(rows: Tensor, shape: torch.Size, dim: int) -> Tensor:
    """Joins along `dim` the tensors of `shape` that lie flat in `rows`, one for each rank."""
    return rows.reshape(rows.shape[0], *shape).movedim(0, dim).flatten(dim, dim + 1)


def stored(x: Tensor, result: Tensor) -> Tensor:
    """`x`, holding `result`."""
    if result is not x:
        with torch.no_grad():
            x.copy_(result)
    return x


def checked_dim(x: Tensor, dim: int) -> int:
    if not -x.dim() <= dim < x.dim():
        raise InputError(f"a tensor of shape {tuple(x.shape)} has no dim {dim}: pass a dim that it has, or reshape it")
    return dim % x.dim()
