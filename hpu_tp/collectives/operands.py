"""Turns callers' tensors into operands that a collective can take, making the breaks that the mode asks for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hpu_tp import bridge, kinds
from hpu_tp.collectives.breaks import Breaks
from hpu_tp.collectives.dtypes import without_autocast
from hpu_tp.errors import InputError


class Operands:
    """`breaks` is None where there are none to manage."""

    def __init__(self, breaks: Breaks | None) -> None:
        self._breaks = breaks

    def are_deferred(self, x: Tensor) -> bool:
        """Whether a collective on `x` waits for the next break, and so can share its launch."""
        return self._breaks is not None and not x.is_cpu

    def writable(self, x: Tensor, kind: str) -> Tensor:
        """What an in-place collective should work on: `x` itself, or a copy."""
        if self._breaks is None or x.is_cpu:
            return x.contiguous()
        return self._breaks.before_writing(kind, x)

    def copies(self, tensors: Sequence[Tensor], kind: str) -> list[Tensor]:
        """Tensors that collectives may overwrite, after one break at most."""
        if self._breaks is None or tensors[0].is_cpu:
            return [copy_of(x) for x in tensors]
        return self._breaks.before_copies(kind, tensors)

    def readable(self, x: Tensor, kind: str = kinds.ALL_GATHER) -> Tensor:
        return self.readable_together([x], kind)[0]

    def readable_together(self, tensors: Sequence[Tensor], kind: str = kinds.ALL_GATHER) -> list[Tensor]:
        """Flat tensors for collectives that only read them, after one break at most."""
        if self._breaks is None or tensors[0].is_cpu:
            return [x.contiguous().view(-1) for x in tensors]
        return self._breaks.before_copies(kind, tensors)

    def after_break(self, tensors: Sequence[Tensor], kind: str) -> list[Tensor]:
        """The tensors, flat, after one break at most. The caller cuts or joins them, and then isolates them."""
        if self._breaks is not None and not tensors[0].is_cpu and self._breaks.keeps_break(kind, tensors):
            bridge.mark_step()
        return [x.reshape(-1) for x in tensors]

    def isolated(self, x: Tensor) -> Tensor:
        """A flat tensor that can join any launch. It may be `x`'s own memory where nothing is deferred."""
        if self._breaks is None or x.is_cpu:
            return x.contiguous().view(-1)
        return self._breaks.isolated(x)


def copy_of(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def joined(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if len(tensors) == 1:
        return tensors[0]
    with without_autocast(tensors[0]):
        return torch.cat(list(tensors), dim)


def concatenated(gathered: Tensor, size: int, shape: torch.Size, dim: int) -> Tensor:
    """Joins along `dim` the `size` tensors of `shape` that lie end to end in `gathered`."""
    if dim:
        return gathered.reshape(size, *shape).movedim(0, dim).flatten(dim, dim + 1)
    whole = (size * shape[0], *shape[1:])
    return gathered if gathered.shape == whole else gathered.reshape(whole)


def checked_dim(x: Tensor, dim: int) -> int:
    if not -x.dim() <= dim < x.dim():
        raise InputError(f"a tensor of shape {tuple(x.shape)} has no dim {dim}: pass a dim that it has, or reshape it")
    return dim % x.dim()
