"""Collectives on flat tensors, with as little Python as will do. The `start_` forms give a Work to wait for.

Calling the group directly halves the host time of torch.distributed's functions. Dynamo traces only the latter.
"""

import torch
import torch.distributed as dist
from torch.compiler import is_compiling

from hpu_tp.errors import InputError

# torch 2.13 warns on the older names, which are the only ones in Intel's builds.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

_UNKNOWN_TO_GLOO = frozenset({torch.int16, torch.float8_e4m3fn, torch.float8_e5m2})


def resolve(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    if group is None:
        group = dist.group.WORLD
        if group is None:
            raise InputError('there is no process group yet: call torch.distributed.init_process_group("hccl") first')
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise InputError(f"rank {dist.get_rank()} is not a member of this group: use the group only on its own ranks")
    if not isinstance(group, dist.ProcessGroup):
        raise InputError(f"{group!r} is not a process group: pass one from torch.distributed.new_group")
    return group


def backend_of(group: dist.ProcessGroup) -> str:
    """Empty for a group that has been destroyed, or was built directly."""
    return dist.get_backend(group) if group in dist.distributed_c10d._world.pg_map else ""


class Transport:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self.size = group.size()
        self._sum = dist.AllreduceOptions()
        self._gather = dist.distributed_c10d.AllgatherOptions()
        self._scatter = dist.ReduceScatterOptions()
        self._exchange = dist.AllToAllOptions()

    def all_reduce(self, x: torch.Tensor) -> None:
        if is_compiling():
            dist.all_reduce(x, group=self._group)
        else:
            self._group.allreduce([x], self._sum).wait()

    def all_gather(self, output: torch.Tensor, x: torch.Tensor) -> None:
        if is_compiling():
            all_gather_single(output, x, group=self._group)
        else:
            self._group._allgather_base(_for_gloo(output), _for_gloo(x), self._gather).wait()

    def reduce_scatter(self, output: torch.Tensor, x: torch.Tensor) -> None:
        if is_compiling():
            reduce_scatter_single(output, x, group=self._group)
        else:
            self._group._reduce_scatter_base(output, _for_gloo(x), self._scatter).wait()

    def all_to_all(self, output: torch.Tensor, x: torch.Tensor) -> None:
        if is_compiling():
            dist.all_to_all_single(output, x, group=self._group)
        else:
            self._group.alltoall_base(_for_gloo(output), _for_gloo(x), [], [], self._exchange).wait()

    def broadcast(self, x: torch.Tensor, src: int) -> None:
        if is_compiling():
            x.copy_(dist._functional_collectives.broadcast(x, src, self._group))
        else:
            dist.broadcast(_for_gloo(x), group=self._group, group_src=src)

    def start_all_reduce(self, x: torch.Tensor) -> dist.Work:
        return self._group.allreduce([x], self._sum)

    def start_all_gather(self, output: torch.Tensor, x: torch.Tensor) -> dist.Work:
        return self._group._allgather_base(_for_gloo(output), _for_gloo(x), self._gather)

    def start_all_to_all(self, output: torch.Tensor, x: torch.Tensor) -> dist.Work:
        return self._group.alltoall_base(_for_gloo(output), _for_gloo(x), [], [], self._exchange)

    def start_broadcast(self, x: torch.Tensor, src: int) -> dist.Work:
        options = dist.BroadcastOptions()
        options.rootRank = src
        return self._group.broadcast([_for_gloo(x)], options)


def _for_gloo(x: torch.Tensor) -> torch.Tensor:
    """gloo refuses some dtypes even where it would only move their bytes, and its threads would track gradients."""
    if x.requires_grad:
        x = x.detach()
    return x.view(-1).view(torch.uint8) if x.dtype in _UNKNOWN_TO_GLOO and x.is_cpu else x
