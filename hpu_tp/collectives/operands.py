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
        self._ones: dict[torch.dtype, Tensor] = {}
        if breaks is not None:
            for dtype in (torch.float32, torch.bfloat16):  # The usual ones are uploaded before any capture.
                self._one(dtype)

    def are_deferred(self, x: Tensor) -> bool:
        """Whether a collective on `x` waits for the next break, and so can share its launch."""
        return self._breaks is not None and not x.is_cpu

    def writable(self, x: Tensor, kind: str) -> Tensor:
        """What an in-place collective should work on: `x` itself, or a copy."""
        if self._breaks is None or x.is_cpu:
            return x.contiguous()
        verdict = self._breaks.verdict(kind, x, may_drop=True)
        if verdict == "drop":
            return x
        # The sender of a broadcast, and no other rank, may have stored its tensor permuted.
        if verdict == "isolate" or self._breaks.is_slow_view(x) or (kind == kinds.BROADCAST and x.dim() > 2):
            x = self.isolated(x)
        if verdict == "keep":
            bridge.mark_step()
        return x

    def copies(self, tensors: Sequence[Tensor], kind: str) -> list[Tensor]:
        """Tensors that collectives may overwrite, after one break at most."""
        return self.readable(tensors, kind) if self.are_deferred(tensors[0]) else [copy_of(x) for x in tensors]

    def readable(self, tensors: Sequence[Tensor], kind: str) -> list[Tensor]:
        """Flat tensors for collectives that only read them, after one break at most. Deferred ones get copies.

        A tensor's own memory may be permuted, and the next launch may overwrite it while a collective still reads it.
        A flattening view is no copy: later releases fold it away.
        """
        keeps_break = self._keeps_break(tensors, kind)
        flats = [self.isolated(x) for x in tensors]
        if keeps_break:
            bridge.mark_step()
        return flats

    def after_break(self, tensors: Sequence[Tensor], kind: str) -> list[Tensor]:
        """The tensors, flat, after one break at most. The caller cuts or joins them, and then isolates them."""
        if self._keeps_break(tensors, kind):
            bridge.mark_step()
        return [x.reshape(-1) for x in tensors]

    def isolated(self, x: Tensor) -> Tensor:
        """A flat tensor that can join any launch. It may be `x`'s own memory where nothing is deferred."""
        if self._breaks is None or x.is_cpu:
            return x.contiguous().view(-1)
        # The factor lives on the device, where no compiler can see its value. A clone would be folded away,
        # and `where` has no fp8 kernel.
        with without_autocast(x):
            return x.reshape(-1) * self._one(x.dtype)

    def _keeps_break(self, tensors: Sequence[Tensor], kind: str) -> bool:
        """For operands that will be copied. The largest decides."""
        if self._breaks is None or tensors[0].is_cpu:
            return False
        return self._breaks.verdict(kind, max(tensors, key=lambda x: x.nbytes), may_drop=False) == "keep"

    def _one(self, dtype: torch.dtype) -> Tensor:
        if dtype not in self._ones:
            with torch.inference_mode(False):
                self._ones[dtype] = torch.ones(1, dtype=dtype, device="cpu").to("hpu")
        return self._ones[dtype]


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
