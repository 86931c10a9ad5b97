"""An all-to-all on one group, overlapped with an all-gather of its result on a group that crosses it.

Both collectives treat every column of the input, seen as one row for each peer, alike. So the columns can be cut into
chunks anywhere, and the result has the same bits.
"""

import itertools
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from hpu_tp import kinds
from hpu_tp.collectives import dtypes
from hpu_tp.collectives.operands import Operands, concatenated, joined
from hpu_tp.collectives.transport import Transport

MAX_DEFAULT_CHUNKS = 8


class _ChunkInFlight(NamedTuple):
    output: Tensor
    work: dist.Work

    def result(self) -> Tensor:
        self.work.wait()
        return self.output


def default_chunks(x: Tensor, chunk_bytes: int) -> int:
    return max(1, min(x.nbytes // chunk_bytes, MAX_DEFAULT_CHUNKS)) if chunk_bytes else 1


class Crossing:
    """Both groups have several ranks, and the tensors have elements."""

    def __init__(self, exchange: Transport, gather: Transport, operands: Operands) -> None:
        self._exchange = exchange
        self._gather = gather
        self._operands = operands

    def run(self, x: Tensor, dim: int, chunks: int) -> Tensor:
        peers = self._exchange.size
        count = x.numel() // peers
        rows = dtypes.sendable(self._operands.after_break([x], kinds.ALL_TO_ALL)[0], peers).view(peers, -1)
        spans = _spans(rows.shape[1], chunks if self._exchange.overlaps else 1)
        if x.is_cpu and len(spans) > 1:
            gathered = self._one_ahead(rows, spans)
        else:
            gathered = self._all_at_once([rows[:, span] for span in spans])
        size = self._gather.size
        return concatenated(dtypes.received(gathered, x.dtype, size * peers, count), size, x.shape, dim)

    def _all_at_once(self, pieces: list[Tensor]) -> Tensor:
        operands = [self._operand(piece) for piece in pieces]
        exchanges = [self._start_exchange(operand) for operand in operands]
        if self._operands.are_deferred(pieces[0]):
            # A wait only ends the launch, so this makes two in all. The device still starts each gather as soon as
            # its own chunk has arrived, because it orders collectives by address.
            for exchange in exchanges:
                exchange.work.wait()
            gathers = [self._start_gather(exchange.output, pieces[0].dtype) for exchange in exchanges]
        else:
            gathers = [self._start_gather(exchange.result(), pieces[0].dtype) for exchange in exchanges]
        return joined([self._by_rank(gather) for gather in gathers], dim=2)

    def _one_ahead(self, rows: Tensor, spans: list[slice]) -> Tensor:
        """gloo would run several exchanges at once, and the first would arrive no sooner than the rest."""
        gathered = rows.new_empty(self._gather.size, *rows.shape)
        exchange = self._start_exchange(self._operand(rows[:, spans[0]]))
        for span, following in itertools.zip_longest(spans, spans[1:]):
            operand = None if following is None else self._operand(rows[:, following])
            received = exchange.result()
            if operand is not None:
                exchange = self._start_exchange(operand)
            gathered[..., span] = self._by_rank(self._start_gather(received, rows.dtype))
        return gathered

    def _by_rank(self, gather: _ChunkInFlight) -> Tensor:
        return gather.result().view(self._gather.size, self._exchange.size, -1)

    def _operand(self, piece: Tensor) -> Tensor:
        # Where the bridge would cast, we do: its cast back ends a launch for each chunk.
        return self._operands.isolated(piece if dtypes.is_exchanged_natively(piece) else piece.to(torch.float32))

    def _start_exchange(self, operand: Tensor) -> _ChunkInFlight:
        output = operand.new_empty(operand.shape)
        return _ChunkInFlight(output, self._exchange.start_all_to_all(output, operand))

    def _start_gather(self, received: Tensor, dtype: torch.dtype) -> _ChunkInFlight:
        operand = received.to(dtype)
        output = operand.new_empty(self._gather.size * operand.numel())
        return _ChunkInFlight(output, self._gather.start_all_gather(output, operand))


def _spans(count: int, chunks: int) -> list[slice]:
    """At most `chunks` spans, none empty. They start at even columns, because HCCL moves 1-byte values in pairs."""
    pairs = -(-count // 2)
    chunks = min(chunks, pairs)
    bounds = [min(count, 2 * (index * pairs // chunks)) for index in range(chunks + 1)]
    return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]
