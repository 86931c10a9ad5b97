"""Independent collectives that share one launch: all are issued, and only then awaited."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hpu_tp import bridge, kinds
from hpu_tp.collectives import dtypes
from hpu_tp.collectives.operands import Operands, checked_dim, concatenated, copy_of, joined
from hpu_tp.collectives.transport import Transport

_PACKED_BYTES = 128 * 2**10  # Above this, copying host tensors in and out costs more than the round trips saved.


class Grouped:
    """Its tensors are on one device, and its group has several ranks."""

    def __init__(self, transport: Transport, operands: Operands, sums: dtypes.Sums) -> None:
        self._transport = transport
        self._operands = operands
        self._sums = sums
        self._size = transport.size
        self._buffers: weakref.WeakKeyDictionary[Any, dict[object, Tensor]] = weakref.WeakKeyDictionary()
        self._collectives_start_early = bridge.flag_is_on("PT_HPU_ENABLE_SFG")

    def all_gather(self, tensors: Sequence[Tensor], dim: int, shares_buffers: bool) -> list[Tensor]:
        tensors = [x if x.dim() else x.view(1) for x in tensors]
        dims = [checked_dim(x, dim) for x in tensors]
        filled = [x for x in tensors if x.numel()]
        gathered = iter(self._gathered(filled, shares_buffers) if filled else ())
        return [
            concatenated(next(gathered) if x.numel() else x.new_empty(0), self._size, x.shape, dim)
            for x, dim in zip(tensors, dims, strict=True)
        ]

    def all_reduce(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        filled = [x for x in tensors if x.numel()]
        sums = iter(self._summed(filled) if filled else ())
        return [next(sums) if x.numel() else copy_of(x) for x in tensors]

    def _gathered(self, tensors: list[Tensor], shares_buffers: bool) -> list[Tensor]:
        overlaps = self._transport.overlaps
        if overlaps and tensors[0].is_cpu and len(tensors) > 1 and sum(x.nbytes for x in tensors) <= _PACKED_BYTES:
            return self._gathered_as_bytes(tensors)
        operands = self._operands.readable([dtypes.sendable(x) for x in tensors], kinds.ALL_GATHER)
        shares_buffers = shares_buffers and overlaps and self._operands.are_deferred(tensors[0])
        if shares_buffers and bridge.capture.graph() is not None:
            outputs = self._through_shared_buffers(operands)
        else:
            outputs = self._gather_into([x.new_empty(self._size * x.numel()) for x in operands], operands)
        return [self._received(output, x) for output, x in zip(outputs, tensors, strict=True)]

    def _through_shared_buffers(self, operands: list[Tensor]) -> list[Tensor]:
        """A graph keeps every `empty` that it writes, but frees what it computes. So callers get computed copies.

        No buffer leaves this method, and each belongs to one graph. Nothing that outlives the call can depend on it.
        """
        known = self._buffers.setdefault(bridge.capture.graph(), {})
        keys = [(position, self._size * x.numel(), x.dtype) for position, x in enumerate(operands)]
        if self._collectives_start_early and not known.keys().isdisjoint(keys):
            bridge.mark_step()  # This gather could overtake the copy out of the last one.
        for key, x in zip(keys, operands, strict=True):
            if key not in known:
                with torch.inference_mode(False):
                    known[key] = torch.empty(key[1], dtype=x.dtype, device=x.device)
        return [self._operands.isolated(buffer) for buffer in self._gather_into([known[key] for key in keys], operands)]

    def _gather_into(self, outputs: list[Tensor], operands: list[Tensor]) -> list[Tensor]:
        works = [self._transport.start_all_gather(output, x) for output, x in zip(outputs, operands, strict=True)]
        for work in works:
            work.wait()
        return outputs

    def _gathered_as_bytes(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """For the host alone: the lazy bridge may store int64 as int32, so there the bytes are not what they seem."""
        # Flattening would keep the stride of a single element, which then cannot be seen as bytes.
        packed = joined([x.contiguous().as_strided([x.numel()], [1]).view(torch.uint8) for x in tensors])
        gathered = packed.new_empty(self._size * packed.numel())
        self._transport.all_gather(gathered, packed)
        parts = gathered.view(self._size, -1).split([x.nbytes for x in tensors], dim=1)
        return [copy_of(part).view(-1).view(x.dtype) for part, x in zip(parts, tensors, strict=True)]

    def _summed(self, tensors: list[Tensor]) -> list[Tensor]:
        """One collective for each tensor. Packing them would change the order of the sums, and so their bits."""
        sent = [x if self._sums.is_native(x) or not dtypes.fits_fp32(x.dtype) else x.float() for x in tensors]
        summed = [self._sums.is_native(x) for x in sent]
        copies = self._operands.copies([dtypes.sendable(x) for x in sent], kinds.ALL_REDUCE)
        operands = [x if x.dim() == 1 else x.view(-1) for x in copies]
        outputs = [
            operand if is_summed else operand.new_empty(self._size * operand.numel())
            for operand, is_summed in zip(operands, summed, strict=True)
        ]
        works = [
            self._transport.start_all_reduce(output) if is_summed else self._transport.start_all_gather(output, operand)
            for output, operand, is_summed in zip(outputs, operands, summed, strict=True)
        ]
        for work in works:
            work.wait()
        return [
            output.to(x.dtype).view(x.shape) if is_summed else dtypes.sum_of_parts(self._received(output, x), x)
            for x, output, is_summed in zip(tensors, outputs, summed, strict=True)
        ]

    def _received(self, gathered: Tensor, x: Tensor) -> Tensor:
        return dtypes.received(gathered, x.dtype, self._size, x.numel())
