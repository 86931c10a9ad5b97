"""The all-reduce and all-gather that the Gaudi runners make today: the baseline of every comparison."""

import torch
import torch.distributed as dist

from hpu_tp import bridge
from hpu_tp.collectives import transport


class Stock:
    """Its all-reduce works in place. With `mark=False` the breaks are simply deleted, for comparisons only."""

    def __init__(self, group: dist.ProcessGroup | None = None, mark: bool = True) -> None:
        self.group = transport.resolve(group)
        self.rank = self.group.rank()
        self.size = self.group.size()
        self._marks = mark and bridge.state() is not bridge.State.ABSENT
        bridge.protect_captures()
        transport.release_at_exit(self)

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            if self._marks:
                bridge.mark_step()
            dist.all_reduce(x, group=self.group)
        return x

    all_reduce_ = all_reduce_donated = all_reduce

    def all_gather(self, x: torch.Tensor, dim: int = -1) -> torch.Tensor:
        if self.size == 1:
            return x
        dim %= x.dim()
        gathered = torch.empty((self.size * x.shape[0], *x.shape[1:]), dtype=x.dtype, device=x.device)
        if self._marks:
            bridge.mark_step()
        transport.all_gather_single(gathered, x, group=self.group)
        return gathered.reshape(self.size, *x.shape).movedim(0, dim).flatten(dim, dim + 1)
