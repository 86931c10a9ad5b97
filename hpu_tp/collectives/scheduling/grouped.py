"""Independent collectives that share one launch: all are issued, and only then awaited."""

import collections
import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from hpu_tp import bridge
from hpu_tp.collectives import dtypes
from hpu_tp.collectives.breaks import without_autocast
from hpu_tp.collectives.operands import Operands, checked_dim, concatenated, joined
from hpu_tp.collectives.transport import Transport

_PACKED_BYTES = 128 * 2**10  # Above this, copying host tensors in and out costs more than the round trips saved.
_KEPT_BUFFER_SETS = 4


class GatherBuffers:
    """Outputs that successive gathers take turns to use. A captured graph keeps every `empty` that it writes."""

    def __init__(self) -> None:
        # Dropping a set is safe: the graphs that were captured with it hold it themselves.
        self._free: collections.deque[tuple[object, list[Tensor]]] = collections.deque(maxlen=_KEPT_BUFFER_SETS)
        self._collectives_start_early = bridge.flag_is_on("PT_HPU_ENABLE_SFG")

    @contextlib.contextmanager
    def lent(self, operands: Sequence[Tensor], size: int) -> Iterator[list[Tensor]]:
        key = [(x.numel(), x.dtype, x.device) for x in operands]
        position = next((position for position, (known, _) in enumerate(self._free) if known == key), None)
        if position is None:
            # `empty` is allocated at once, even in a capture. A computed tensor would be freed after each replay.
            with torch.inference_mode(False):
                buffers = [torch.empty(size * count, dtype=dtype, device=device) for count, dtype, device in key]
        else:
            buffers = self._free[position][1]
            del self._free[position]
        yield buffers
        if self._collectives_start_early:  # The next gather could overtake a reader that is still pending (H2).
            bridge.mark_step()
        self._free.append((key, buffers))


class Grouped:
    """Its tensors are on one device, and its group has several ranks."""

    def __init__(self, transport: Transport, operands: Operands, sums: dtypes.Sums) -> None:
        self._transport, self._operands, self._sums, self._size = transport, operands, sums, transport.size
        self._buffers = GatherBuffers()

    def all_gather(self, tensors: Sequence[Tensor], dim: int) -> list[Tensor]:
        with self.gathered(tensors, dim, shares_buffers=False) as results:
            return results

    @contextlib.contextmanager
    def gathered(self, tensors: Sequence[Tensor], dim: int, shares_buffers: bool = True) -> Iterator[list[Tensor]]:
        tensors = [x if x.dim() else x.view(1) for x in tensors]
        dims = [checked_dim(x, dim) for x in tensors]
        with self._gathered_rows([x for x in tensors if x.numel()], shares_buffers) as gathered:
            rows = iter(gathered)
            yield [
                concatenated(next(rows) if x.numel() else x.new_empty(self._size, 0), x.shape, dim)
                for x, dim in zip(tensors, dims, strict=True)
            ]

    def all_reduce(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        filled = [x for x in tensors if x.numel()]
        sums = iter(self._summed(filled) if filled else ())
        return [next(sums) if x.numel() else x for x in tensors]

    @contextlib.contextmanager
    def _gathered_rows(self, tensors: list[Tensor], shares_buffers: bool) -> Iterator[list[Tensor]]:
        if not tensors:
            yield []
        elif tensors[0].is_cpu and len(tensors) > 1 and sum(x.nbytes for x in tensors) <= _PACKED_BYTES:
            yield self._gather_as_bytes(tensors)
        else:
            operands = self._operands.readable_together([dtypes.evened(x) for x in tensors])
            if shares_buffers and not tensors[0].is_cpu:
                with self._buffers.lent(operands, self._size) as outputs:
                    yield self._gather_into(outputs, operands, tensors)
            else:
                yield self._gather_into([x.new_empty(self._size * x.numel()) for x in operands], operands, tensors)

    def _summed(self, tensors: list[Tensor]) -> list[Tensor]:
        """One collective for each tensor. Packing them would change the order of the sums, and so their bits."""
        sent = [x if self._sums.is_native(x) or not dtypes.fits_fp32(x.dtype) else x.float() for x in tensors]
        summed = [self._sums.is_native(x) for x in sent]
        operands = self._operands.readable_together([dtypes.evened(x) for x in sent])
        outputs = [
            self._own(operand, x) if is_summed else operand.new_empty(self._size * operand.numel())
            for x, operand, is_summed in zip(tensors, operands, summed, strict=True)
        ]
        works = [
            self._transport.start_all_reduce(output) if is_summed else self._transport.start_all_gather(output, operand)
            for output, operand, is_summed in zip(outputs, operands, summed, strict=True)
        ]
        for work in works:
            work.wait()
        with without_autocast():
            return [
                (output if is_summed else dtypes.sum_of_rows(self._rows(output, x))).to(x.dtype).view(x.shape)
                for x, output, is_summed in zip(tensors, outputs, summed, strict=True)
            ]

    def _own(self, operand: Tensor, x: Tensor) -> Tensor:
        """The inputs may share memory, so none is summed in place."""
        return operand.clone() if operand.dtype is x.dtype and not self._operands.are_deferred(x) else operand

    def _gather_into(self, outputs: list[Tensor], operands: list[Tensor], tensors: list[Tensor]) -> list[Tensor]:
        works = [self._transport.start_all_gather(output, x) for output, x in zip(outputs, operands, strict=True)]
        for work in works:
            work.wait()
        return [self._rows(output, x) for output, x in zip(outputs, tensors, strict=True)]

    def _rows(self, gathered: Tensor, x: Tensor) -> Tensor:
        rows = gathered.view(self._size, -1)
        return rows if rows.shape[1] == x.numel() else rows[:, : x.numel()].contiguous()

    def _gather_as_bytes(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """For the host alone: the lazy bridge may store int64 as int32, so there the bytes are not what they seem."""
        packed = joined([_dense(x).view(torch.uint8) for x in tensors])
        gathered = packed.new_empty(self._size * packed.numel())
        self._transport.all_gather(gathered, packed)
        parts = gathered.view(self._size, -1).split([x.nbytes for x in tensors], dim=1)
        return [
            _dense(part, copy=True).view(x.dtype).view(self._size, -1) for part, x in zip(parts, tensors, strict=True)
        ]


def _dense(x: Tensor, copy: bool = False) -> Tensor:
    """Flat with a stride of 1, which `contiguous` does not promise for a single element."""
    flat = x.detach().reshape(-1)
    return flat.clone(memory_format=torch.contiguous_format) if copy or flat.stride(0) != 1 else flat
