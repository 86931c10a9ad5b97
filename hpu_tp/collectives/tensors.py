"""Collectives that are right for every operand. The mode lies in the Transport and the Operands that they are given."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from hpu_tp import kinds
from hpu_tp.collectives import dtypes
from hpu_tp.collectives.gradients import run_all_detached, run_detached, stored
from hpu_tp.collectives.operands import Operands, checked_dim, concatenated, copy_of, joined
from hpu_tp.collectives.transport import Transport
from hpu_tp.errors import InputError


class TensorCollectives:
    """Every rank passes the same shape and dtype. Results share no memory with operands, unless a method says so."""

    def __init__(self, rank: int, transport: Transport, operands: Operands, chunk_bytes: int) -> None:
        self.rank = rank
        self.size = transport.size
        self.transport = transport
        self.operands = operands
        self.sums = dtypes.Sums()
        self._chunk_bytes = chunk_bytes

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over all ranks. `x` is left as it was."""
        return run_detached(self._sum, x, may_overwrite=False)

    def all_reduce_donated(self, x: Tensor) -> Tensor:
        """The sum over all ranks, without the copy. The caller has just computed `x`, and never uses it or its aliases
        again: a replay of an HPU graph would use an input or a constant again."""
        return run_detached(self._sum, x)

    def all_reduce_(self, x: Tensor) -> Tensor:
        """Overwrites `x` with the sum over all ranks, and returns it."""
        return stored(x, run_detached(self._sum, x))

    def all_gather(self, x: Tensor, dim: int = -1) -> Tensor:
        """Every rank's `x`, concatenated along `dim`. A 0-dim tensor counts as having one element."""
        return run_detached(self._gather, x, dim=dim)

    def reduce_scatter(self, x: Tensor, dim: int = 0) -> Tensor:
        """This rank's equal share, along `dim`, of the sum over all ranks."""
        return run_detached(self._scatter, x, dim=self._shared_dim(x, dim, kinds.REDUCE_SCATTER))

    def all_to_all(self, x: Tensor) -> Tensor:
        """Cuts `x` into equal parts along its first dim, sends part r to rank r, and joins the parts received."""
        self._shared_dim(x, 0, kinds.ALL_TO_ALL)
        return run_detached(self._exchange, x)

    def broadcast(self, x: Tensor, src: int = 0) -> Tensor:
        """Overwrites `x` with that of rank `src` of the group, and returns it."""
        self._check_source(src)
        return stored(x, run_detached(self._broadcast, x, src=src))

    def all_reduce_many(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """`all_reduce` of independent tensors of any dtypes, in one launch."""
        return run_all_detached(self._sum_many, tensors)

    def all_gather_many(self, tensors: Sequence[Tensor], dim: int = 0) -> list[Tensor]:
        """`all_gather` of independent tensors of any dtypes, in one launch."""
        return run_all_detached(self._gather_many, tensors, dim=dim, shares_buffers=False)

    def gathered(self, tensors: Sequence[Tensor], dim: int = 0) -> AbstractContextManager[list[Tensor]]:
        """`all_gather_many` through buffers that all such calls in one HPU graph share."""
        return nullcontext(run_all_detached(self._gather_many, tensors, dim=dim, shares_buffers=True))

    def all_to_all_then_all_gather(self, x: Tensor, gather_on: Any, dim: int = 0, chunks: int | None = None) -> Tensor:
        """`gather_on.all_gather(self.all_to_all(x), dim)`, in chunks, so that the two collectives overlap."""
        dim = checked_dim(x, dim)
        self._shared_dim(x, 0, kinds.ALL_TO_ALL)
        if chunks is not None and chunks < 1:
            raise InputError(f"cannot cut a tensor into {chunks} chunks: ask for at least 1")
        if not self._can_schedule([x]) or gather_on.size == 1 or x.numel() == 0:
            return gather_on.all_gather(self.all_to_all(x), dim)
        from hpu_tp.collectives.scheduling.crossing import Crossing, default_chunks

        chunks = chunks or default_chunks(x, self._chunk_bytes)
        return run_detached(Crossing(self.transport, gather_on.transport, self.operands).run, x, dim=dim, chunks=chunks)

    def _sum(self, x: Tensor, may_overwrite: bool = True) -> Tensor:
        if self.size == 1 or x.numel() == 0:
            return x if may_overwrite else copy_of(x)
        if self.sums.is_native(x):
            if may_overwrite:
                buffer = self.operands.writable(x, kinds.ALL_REDUCE)
            else:
                [buffer] = self.operands.copies([x], kinds.ALL_REDUCE)
            self.transport.all_reduce(buffer)
            return x if buffer is x else buffer.view(x.shape)
        if dtypes.fits_fp32(x.dtype):
            return self._sum(x.float()).to(x.dtype)
        return dtypes.sum_of_parts(self._gather_flat(x if x.dim() else x.view(1)), x)

    def _gather(self, x: Tensor, dim: int) -> Tensor:
        if x.dim() == 0:
            x = x.view(1)
        dim = checked_dim(x, dim)
        if self.size == 1:
            return copy_of(x)
        return concatenated(self._gather_flat(x) if x.numel() else x.new_empty(0), self.size, x.shape, dim)

    def _gather_flat(self, x: Tensor) -> Tensor:
        """Every rank's `x`, end to end, in no set shape."""
        sent = dtypes.sendable(x)
        if is_compiling():  # A flattening view would run as an eager op between two recipes.
            gathered = self.transport.traced_all_gather(sent.contiguous())
        else:
            [flat] = self.operands.readable([sent], kinds.ALL_GATHER)
            gathered = flat.new_empty(self.size * flat.numel())
            self.transport.all_gather(gathered, flat)
        return dtypes.received(gathered, x.dtype, self.size, x.numel())

    def _scatter(self, x: Tensor, dim: int) -> Tensor:
        length = x.shape[dim] // self.size
        if self.size == 1 or x.numel() == 0:
            return copy_of(x.narrow(dim, 0, length))
        if self.sums.is_native(x):
            by_rank = x.unflatten(dim, (self.size, length)).movedim(dim, 0)
            [flat] = self.operands.readable([by_rank if dim else x], kinds.REDUCE_SCATTER)
            share = flat.new_empty(flat.numel() // self.size)
            self.transport.reduce_scatter(share, flat)
            return share.view(by_rank.shape[1:])
        if dtypes.fits_fp32(x.dtype):
            return self._scatter(x.float(), dim).to(x.dtype)
        return self._sum(x, may_overwrite=False).narrow(dim, self.rank * length, length).contiguous()

    def _exchange(self, x: Tensor) -> Tensor:
        if self.size == 1 or x.numel() == 0:
            return copy_of(x)
        [flat] = self.operands.readable([dtypes.sendable(x, self.size)], kinds.ALL_TO_ALL)
        exchanged = flat.new_empty(flat.shape)
        self.transport.all_to_all(exchanged, flat)
        return dtypes.received(exchanged, x.dtype, self.size, x.numel() // self.size).view(x.shape)

    def _broadcast(self, x: Tensor, src: int) -> Tensor:
        if self.size == 1 or x.numel() == 0:
            return x
        buffer = self.operands.writable(dtypes.sendable(x), kinds.BROADCAST)
        self.transport.broadcast(buffer, src)
        return x if buffer is x else dtypes.received(buffer, x.dtype, 1, x.numel()).view(x.shape)

    def _sum_many(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self._can_schedule(tensors):
            return self._grouped.all_reduce(tensors)
        if not (is_compiling() and self.transport.overlaps):
            return [self._sum(x, may_overwrite=False) for x in tensors]
        # Intel's backend ends a recipe at each all-reduce, even among independent ones.
        packs: dict[tuple[torch.dtype, torch.device], list[int]] = {}
        for index, x in enumerate(tensors):
            packs.setdefault((x.dtype, x.device), []).append(index)
        sums: dict[int, Tensor] = {}
        for indices in packs.values():
            flat = joined([tensors[index].reshape(-1) for index in indices])
            pack = self._sum(flat, may_overwrite=len(indices) > 1)  # A lone tensor is still the caller's.
            sums.update(zip(indices, pack.split([tensors[index].numel() for index in indices]), strict=True))
        return [sums[index].view(x.shape) for index, x in enumerate(tensors)]

    def _gather_many(self, tensors: Sequence[Tensor], dim: int, shares_buffers: bool) -> list[Tensor]:
        if self._can_schedule(tensors):
            return self._grouped.all_gather(tensors, dim, shares_buffers)
        return [self._gather(x, dim) for x in tensors]

    @functools.cached_property
    def _grouped(self) -> Any:
        from hpu_tp.collectives.scheduling.grouped import Grouped

        return Grouped(self.transport, self.operands, self.sums)

    def _can_schedule(self, tensors: Sequence[Tensor]) -> bool:
        """Dynamo cannot trace a Work."""
        if self.size == 1 or not tensors or is_compiling():
            return False
        return all(x.device == tensors[0].device for x in tensors)

    def _check_source(self, src: int) -> None:
        if not 0 <= src < self.size:
            raise InputError(f"src={src} is not a rank of this group: use 0 to {self.size - 1}")

    def _shared_dim(self, x: Tensor, dim: int, collective: str) -> int:
        dim = checked_dim(x, dim)
        if x.shape[dim] % self.size:
            raise InputError(
                f"{collective} cannot share dim {dim} of shape {tuple(x.shape)} among {self.size} ranks: "
                f"pad it to a multiple of {self.size}"
            )
        return dim
