"""Collectives that are right for every operand and take as few launches as the mode allows."""

import torch
import torch.distributed as dist

from hpu_tp import bridge
from hpu_tp.collectives import dtypes, transport
from hpu_tp.collectives.breaks import Breaks
from hpu_tp.collectives.startup import start_up
from hpu_tp.collectives.stock import Stock
from hpu_tp.errors import InputError
from hpu_tp.settings import Settings


class Communicator:
    """Blocking collectives on one process group. Every rank passes the same shape and dtype.

    Make it on all ranks of the group, before any HPU graph is captured.
    """

    def __init__(self, group: dist.ProcessGroup | None = None, settings: Settings | None = None) -> None:
        self.settings = settings or Settings.from_env()
        self.group = transport.resolve(group)
        self.rank = self.group.rank()
        self.size = self.group.size()
        start_up(self.group, self.settings)
        self._stock = Stock(self.group) if self.settings.mode == "off" else None
        self._transport = transport.Transport(self.group)
        self._sums = dtypes.Sums()
        # The other two groups of the bridge break the graph themselves, or have no graph.
        manages_breaks = bridge.state() is bridge.State.LAZY_COLLECTIVES and self._stock is None
        self._breaks = Breaks(self.settings) if manages_breaks else None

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
        return self._gather_rows(x).sum(0).to(x.dtype).view(x.shape)

    def all_reduce_(self, x: torch.Tensor) -> torch.Tensor:
        """Overwrites `x` with the sum over all ranks, and returns it."""
        return _store(x, self.all_reduce(x))

    def all_gather(self, x: torch.Tensor, dim: int = -1) -> torch.Tensor:
        """Every rank's `x`, concatenated along `dim`. A 0-dim tensor counts as having one element."""
        if x.dim() == 0:
            x = x.view(1)
        dim = _checked_dim(x, dim)
        if self._stock is not None:
            return self._stock.all_gather(x, dim)
        if self.size == 1:
            return x
        shape = list(x.shape)
        shape[dim] *= self.size
        if x.numel() == 0:
            return x.new_empty(shape)
        rows = self._gather_rows(x)
        return rows.reshape(shape) if dim == 0 else rows.view(self.size, *x.shape).movedim(0, dim).reshape(shape)

    def reduce_scatter(self, x: torch.Tensor, dim: int = 0) -> torch.Tensor:
        """This rank's equal share, along `dim`, of the sum over all ranks."""
        dim = _checked_dim(x, dim)
        length = self._share_of(x, dim, "reduce_scatter")
        if self._stock is not None:
            return self._stock.reduce_scatter(x, dim)
        if self.size == 1 or x.numel() == 0:
            return x.narrow(dim, 0, length)
        if self._sums.is_native(x):
            return self._scatter_natively(x, dim)
        if dtypes.fits_fp32(x.dtype):
            return self._scatter_natively(x.float(), dim).to(x.dtype)
        return self.all_reduce(x).narrow(dim, self.rank * length, length).contiguous()

    def all_to_all(self, x: torch.Tensor) -> torch.Tensor:
        """Cuts `x` into equal parts along its first dim, sends part r to rank r, and joins the parts received."""
        self._share_of(x, _checked_dim(x, 0), "all_to_all")
        if self._stock is not None:
            return self._stock.all_to_all(x)
        if self.size == 1 or x.numel() == 0:
            return x
        count = x.numel() // self.size
        pads = dtypes.needs_padding(x, count)
        flat = self._readable(dtypes.padded(x.reshape(self.size, count)) if pads else x)
        received = flat.new_empty(flat.shape)
        self._transport.all_to_all(received, flat)
        return received.view(self.size, -1)[:, :count].reshape(x.shape) if pads else received.view(x.shape)

    def broadcast(self, x: torch.Tensor, src: int = 0) -> torch.Tensor:
        """Overwrites `x` with that of rank `src` of the group, and returns it."""
        if not 0 <= src < self.size:
            raise InputError(f"src={src} is not a rank of this group: use 0 to {self.size - 1}")
        if self._stock is not None:
            return self._stock.broadcast(x, src)
        if self.size == 1 or x.numel() == 0:
            return x
        pads = dtypes.needs_padding(x, x.numel())
        buffer = self._writable(dtypes.padded(x.reshape(-1)) if pads else x, sends_layout=True)
        self._transport.broadcast(buffer, src)
        return _store(x, buffer if buffer is x else (buffer[:-1] if pads else buffer).view(x.shape))

    def _sum_natively(self, x: torch.Tensor) -> torch.Tensor:
        buffer = self._writable(x)
        self._transport.all_reduce(buffer)
        return x if buffer is x else buffer.view(x.shape)

    def _gather_rows(self, x: torch.Tensor) -> torch.Tensor:
        """Row r holds rank r's `x`, flattened."""
        count = x.numel()
        pads = dtypes.needs_padding(x, count)
        flat = self._readable(dtypes.padded(x.reshape(-1)) if pads else x)
        gathered = flat.new_empty(self.size * flat.numel())
        self._transport.all_gather(gathered, flat)
        rows = gathered.view(self.size, -1)
        return rows[:, :count].contiguous() if pads else rows

    def _scatter_natively(self, x: torch.Tensor, dim: int) -> torch.Tensor:
        by_rank = x.unflatten(dim, (self.size, -1)).movedim(dim, 0)
        flat = self._readable(by_rank if dim else x)
        share = flat.new_empty(flat.numel() // self.size)
        self._transport.reduce_scatter(share, flat)
        return share.view(by_rank.shape[1:])

    def _writable(self, x: torch.Tensor, sends_layout: bool = False) -> torch.Tensor:
        if self._breaks is None or x.is_cpu:
            return x.contiguous()
        return self._breaks.before_writing(x, sends_layout)

    def _readable(self, x: torch.Tensor) -> torch.Tensor:
        if self._breaks is None or x.is_cpu:
            return x.contiguous().view(-1)
        return self._breaks.before_reading(x)

    def _share_of(self, x: torch.Tensor, dim: int, collective: str) -> int:
        if x.shape[dim] % self.size:
            raise InputError(
                f"{collective} cannot share dim {dim} of shape {tuple(x.shape)} among {self.size} ranks: "
                f"pad it to a multiple of {self.size}"
            )
        return x.shape[dim] // self.size


def _checked_dim(x: torch.Tensor, dim: int) -> int:
    if not -x.dim() <= dim < x.dim():
        raise InputError(f"a tensor of shape {tuple(x.shape)} has no dim {dim}: pass a dim that it has, or reshape it")
    return dim % x.dim()


def _store(x: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    if result is not x:
        with torch.no_grad():
            x.copy_(result)
    return x
