"""Collectives that are right for every operand and take as few launches as the mode allows."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_compiling

from hpu_tp import bridge
from hpu_tp.collectives import dtypes, transport
from hpu_tp.collectives.breaks import Breaks
from hpu_tp.collectives.metadata_format import ObjectCodec
from hpu_tp.collectives.operands import Operands, checked_dim, stored
from hpu_tp.collectives.scheduling.crossing import Crossing, default_chunks
from hpu_tp.collectives.scheduling.grouped import Grouped
from hpu_tp.collectives.scheduling.metadata import Metadata
from hpu_tp.collectives.scheduling.narrowing import Narrowed
from hpu_tp.collectives.scheduling.routes import Route, Routes
from hpu_tp.collectives.shutdown import release_at_exit
from hpu_tp.collectives.startup import start_up
from hpu_tp.collectives.stock import Stock
from hpu_tp.errors import InputError
from hpu_tp.settings import Mode, Settings


class Communicator:
    """Blocking collectives on one process group. Every rank passes the same shape and dtype.

    Make it on all ranks of the group, before any HPU graph is captured.
    """

    def __init__(self, group: dist.ProcessGroup | None = None, settings: Settings | None = None) -> None:
        self.group = transport.resolve(group)
        self.rank = self.group.rank()
        self.size = self.group.size()
        self.settings, self._gate = start_up(self.group, settings or Settings.from_env())
        self._stock = Stock(self.group) if self.settings.mode == "off" else None
        self.transport = transport.Transport(self.group)
        self._sums = dtypes.Sums()
        # The other two groups of the bridge break the graph themselves, or have no graph.
        manages_breaks = bridge.state() is bridge.State.LAZY_COLLECTIVES and self._stock is None
        # On a host-only group, Breaks would acquire a device for nothing.
        manages_breaks = manages_breaks and transport.backend_of(self.group) != "gloo"
        self._breaks = Breaks(self.settings, self._gate) if manages_breaks else None
        self.operands = Operands(self._breaks)
        self._grouped = Grouped(self.transport, self.operands, self._sums)
        self.routes = Routes(self.group, self.transport, self.settings)
        self._metadata = Metadata(self.transport, self.operands, self.routes, packed=self._stock is None)
        narrows = self.settings.wire == "bf16" and self._stock is None and self.size > 1
        self._narrowed = Narrowed(self, self._sums) if narrows else None
        release_at_exit(self)

    @property
    def mode(self) -> Mode:
        """The mode in force, which is `safe` once a plan turns out not to fit."""
        return "safe" if self._gate and self._gate.has_fallen_back() else self.settings.mode

    @property
    def activations(self) -> "Communicator | Narrowed":
        """These collectives, for tensors that HPU_TP_WIRE=bf16 may round. The Communicator's own never round."""
        return self._narrowed or self

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """The sum over all ranks. Use the result: `x` may or may not be overwritten."""
        if self._stock is not None:
            return self._stock.all_reduce(x)
        if self.size == 1 or x.numel() == 0:
            return x
        if self._sums.is_native(x):
            return self._sum_natively(x)
        if dtypes.fits_fp32(x.dtype):
            return self._sum_natively(x.float()).to(x.dtype)
        return dtypes.sum_of_rows(self._gather_flat(x).view(self.size, -1)).to(x.dtype).view(x.shape)

    all_reduce_donated = all_reduce

    def all_reduce_(self, x: torch.Tensor) -> torch.Tensor:
        """Overwrites `x` with the sum over all ranks, and returns it."""
        return stored(x, self.all_reduce(x))

    def all_gather(self, x: torch.Tensor, dim: int = -1) -> torch.Tensor:
        """Every rank's `x`, concatenated along `dim`. A 0-dim tensor counts as having one element."""
        if x.dim() == 0:
            x = x.view(1)
        dim = checked_dim(x, dim)
        if self._stock is not None:
            return self._stock.all_gather(x, dim)
        if self.size == 1:
            return _copy_of(x)
        shape = list(x.shape)
        shape[dim] *= self.size
        if x.numel() == 0:
            return x.new_empty(shape)
        flat = self._gather_flat(x)
        return flat.view(*shape) if dim == 0 else flat.view(self.size, *x.shape).movedim(0, dim).reshape(*shape)

    def reduce_scatter(self, x: torch.Tensor, dim: int = 0) -> torch.Tensor:
        """This rank's equal share, along `dim`, of the sum over all ranks."""
        dim = checked_dim(x, dim)
        length = self._share_of(x, dim, "reduce_scatter")
        if self._stock is not None:
            return self._stock.reduce_scatter(x, dim)
        if self.size == 1 or x.numel() == 0:
            return _copy_of(x.narrow(dim, 0, length))
        if self._sums.is_native(x):
            return self._scatter_natively(x, dim)
        if dtypes.fits_fp32(x.dtype):
            return self._scatter_natively(x.float(), dim).to(x.dtype)
        return self.all_reduce(x).narrow(dim, self.rank * length, length).contiguous()

    def all_to_all(self, x: torch.Tensor) -> torch.Tensor:
        """Cuts `x` into equal parts along its first dim, sends part r to rank r, and joins the parts received."""
        self._share_of(x, checked_dim(x, 0), "all_to_all")
        if self._stock is not None:
            return self._stock.all_to_all(x)
        if self.size == 1 or x.numel() == 0:
            return _copy_of(x)
        count = x.numel() // self.size
        pads = dtypes.needs_padding(x, count)
        flat = self.operands.readable(dtypes.padded(x.reshape(self.size, count)) if pads else x)
        received = flat.new_empty(flat.shape)
        self.transport.all_to_all(received, flat)
        return received.view(self.size, -1)[:, :count].reshape(x.shape) if pads else received.view(x.shape)

    def broadcast(self, x: torch.Tensor, src: int = 0) -> torch.Tensor:
        """Overwrites `x` with that of rank `src` of the group, and returns it."""
        self._check_source(src)
        if self._stock is not None:
            return self._stock.broadcast(x, src)
        if self.size == 1 or x.numel() == 0:
            return x
        pads = dtypes.needs_padding(x, x.numel())
        buffer = self.operands.writable(dtypes.padded(x.reshape(-1)) if pads else x, sends_layout=True)
        self.transport.broadcast(buffer, src)
        return stored(x, buffer if buffer is x else (buffer[:-1] if pads else buffer).view(x.shape))

    def all_reduce_many(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The sums of independent tensors of any dtypes, in one launch. The inputs are left as they were."""
        if not self._in_one_launch(tensors):
            copies = [x.clone(memory_format=torch.contiguous_format) for x in tensors]
            return [self.all_reduce(x) for x in copies]
        return self._grouped.all_reduce(tensors)

    def all_gather_many(self, tensors: Sequence[torch.Tensor], dim: int = 0) -> list[torch.Tensor]:
        """`all_gather` of independent tensors of any dtypes, in one launch."""
        if not self._in_one_launch(tensors):
            return [self.all_gather(x, dim) for x in tensors]
        return self._grouped.all_gather(tensors, dim)

    def gathered(self, tensors: Sequence[torch.Tensor], dim: int = 0) -> AbstractContextManager[list[torch.Tensor]]:
        """`all_gather_many` into buffers that later calls use again, so the results hold only inside the block."""
        if not self._in_one_launch(tensors):
            return nullcontext(self.all_gather_many(tensors, dim))
        return self._grouped.gathered(tensors, dim)

    def all_to_all_then_all_gather(
        self, x: torch.Tensor, gather_on: "Communicator", dim: int = 0, chunks: int | None = None
    ) -> torch.Tensor:
        """`gather_on.all_gather(self.all_to_all(x), dim)`, in chunks, so that the two collectives overlap."""
        dim = checked_dim(x, dim)
        self._share_of(x, 0, "all_to_all")
        if chunks is None:
            chunks = default_chunks(x, self.settings.chunk_bytes)
        elif chunks < 1:
            raise InputError(f"cannot cut a tensor into {chunks} chunks: ask for at least 1")
        if not self._in_one_launch([x]) or gather_on.size == 1 or x.numel() == 0 or (chunks == 1 and x.is_cpu):
            return gather_on.all_gather(self.all_to_all(x), dim)
        return Crossing(self.transport, gather_on.transport, self.operands).run(x, dim, chunks)

    def broadcast_dict(
        self,
        values: dict[Any, Any] | None = None,
        src: int = 0,
        *,
        objects: ObjectCodec | None = None,
        route: Route | None = None,
    ) -> dict[Any, Any]:
        """The dict of rank `src` of the group. The other ranks pass None.

        `objects` encodes values that are not tensors or plain data. `route` stands in for HPU_TP_BROADCAST's.
        """
        self._check_source(src)
        if self.rank != src:
            return self._metadata.receive(src, objects, route)
        return self._metadata.send(values, src, objects, route)

    def _sum_natively(self, x: torch.Tensor) -> torch.Tensor:
        buffer = self.operands.writable(x)
        self.transport.all_reduce(buffer)
        return x if buffer is x else buffer.view(x.shape)

    def _gather_flat(self, x: torch.Tensor) -> torch.Tensor:
        """Every rank's `x`, end to end."""
        count = x.numel()
        pads = dtypes.needs_padding(x, count)
        flat = self.operands.readable(dtypes.padded(x.reshape(-1)) if pads else x)
        gathered = flat.new_empty(self.size * flat.numel())
        self.transport.all_gather(gathered, flat)
        return gathered.view(self.size, -1)[:, :count].contiguous().view(-1) if pads else gathered

    def _scatter_natively(self, x: torch.Tensor, dim: int) -> torch.Tensor:
        by_rank = x.unflatten(dim, (self.size, -1)).movedim(dim, 0)
        flat = self.operands.readable(by_rank if dim else x)
        share = flat.new_empty(flat.numel() // self.size)
        self.transport.reduce_scatter(share, flat)
        return share.view(by_rank.shape[1:])

    def _in_one_launch(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Dynamo cannot trace a Work, and a compiled graph has no launches to share."""
        if self._stock is not None or self.size == 1 or not tensors or is_compiling():
            return False
        return all(x.device == tensors[0].device for x in tensors)

    def _check_source(self, src: int) -> None:
        if not 0 <= src < self.size:
            raise InputError(f"src={src} is not a rank of this group: use 0 to {self.size - 1}")

    def _share_of(self, x: torch.Tensor, dim: int, collective: str) -> int:
        if x.shape[dim] % self.size:
            raise InputError(
                f"{collective} cannot share dim {dim} of shape {tuple(x.shape)} among {self.size} ranks: "
                f"pad it to a multiple of {self.size}"
            )
        return x.shape[dim] // self.size


def _copy_of(x: torch.Tensor) -> torch.Tensor:
    """For a group of one, whose caller may overwrite the operand just as on any other."""
    return x.detach().clone(memory_format=torch.contiguous_format)
