"""HPU_TP_WIRE=bf16: activations travel as bf16. Nothing is narrowed unless its caller calls it an activation."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from hpu_tp.collectives import dtypes
from hpu_tp.collectives.gradients import stored
from hpu_tp.collectives.tensors import TensorCollectives


class Narrowed:
    """A Communicator's collectives, with fp32 sent as bf16, and fp16 too wherever the bridge would send it as fp32.

    Results come back in the dtype given. Integers and all other dtypes travel as they are.
    """

    def __init__(self, comm: TensorCollectives) -> None:
        self._comm = comm
        self.rank = comm.rank
        self.size = comm.size
        self.transport = comm.transport

    def summand(self, x: Tensor) -> Tensor:
        return _narrowed(x, self._comm.sums.is_native)

    def all_reduce(self, x: Tensor) -> Tensor:
        sent = self.summand(x)
        return self._comm.all_reduce(x) if sent is x else self._comm.all_reduce_donated(sent).to(x.dtype)

    def all_reduce_donated(self, x: Tensor) -> Tensor:
        return self._comm.all_reduce_donated(self.summand(x)).to(x.dtype)

    def all_reduce_(self, x: Tensor) -> Tensor:
        return stored(x, self.all_reduce_donated(x))

    def reduce_scatter(self, x: Tensor, dim: int = 0) -> Tensor:
        return self._comm.reduce_scatter(self.summand(x), dim).to(x.dtype)

    def all_gather(self, x: Tensor, dim: int = -1) -> Tensor:
        return self._comm.all_gather(_narrowed(x), dim).to(x.dtype)

    def all_to_all(self, x: Tensor) -> Tensor:
        return self._comm.all_to_all(_narrowed(x, dtypes.is_exchanged_natively)).to(x.dtype)

    def all_to_all_then_all_gather(
        self, x: Tensor, gather_on: "TensorCollectives | Narrowed", dim: int = 0, chunks: int | None = None
    ) -> Tensor:
        sent = _narrowed(x, dtypes.is_exchanged_natively)
        plain = gather_on._comm if isinstance(gather_on, Narrowed) else gather_on
        return self._comm.all_to_all_then_all_gather(sent, plain, dim, chunks).to(x.dtype)

    def all_reduce_many(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return _restored(self._comm.all_reduce_many([self.summand(x) for x in tensors]), tensors)

    def all_gather_many(self, tensors: Sequence[Tensor], dim: int = 0) -> list[Tensor]:
        return _restored(self._comm.all_gather_many([_narrowed(x) for x in tensors], dim), tensors)

    def gathered(self, tensors: Sequence[Tensor], dim: int = 0) -> AbstractContextManager[list[Tensor]]:
        with self._comm.gathered([_narrowed(x) for x in tensors], dim) as results:
            return nullcontext(_restored(results, tensors))


def _narrowed(x: Tensor, travels_as_it_is: Callable[[Tensor], bool] = lambda x: True) -> Tensor:
    """fp16 that travels as fp16 would lose three bits and save nothing."""
    saves_bytes = x.dtype is torch.float32 or (x.dtype is torch.float16 and not travels_as_it_is(x))
    return x.to(torch.bfloat16) if saves_bytes else x


def _restored(results: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
    return [result.to(x.dtype) for result, x in zip(results, tensors, strict=True)]
