"""A process group's collectives, on flat tensors. The `start_` forms give a Work to wait for."""

import atexit
import collections
import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import Tensor
from torch._C import _increment_version
from torch.compiler import is_compiling

from hpu_tp import bridge
from hpu_tp.errors import InputError

# torch 2.13 warns on the older names, which are the only ones in Intel's builds.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
_functional_gather = getattr(functional, "all_gather_single", functional.all_gather_tensor)
_traced_sum = torch.ops._c10d_functional.all_reduce
_wait_for = torch.ops._c10d_functional.wait_tensor

_UNKNOWN_TO_GLOO = frozenset({torch.float8_e4m3fn, torch.float8_e5m2})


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


def has_peers(group: dist.ProcessGroup) -> bool:
    """torch's `fake` backend has a size, but no other process."""
    return group.size() > 1 and backend_of(group) != "fake"


class Tally:
    """How many collectives a Transport has run, in HPU graphs too. Compiled ones are not counted."""

    def __init__(self) -> None:
        self.count = 0
        bridge.protect_captures(_count_replay)

    def add(self) -> None:
        if bridge.capture.begun is None or (graph := bridge.capture.graph()) is None:
            self.count += 1
        else:
            _captured.setdefault(graph, collections.Counter())[self] += 1
            if not bridge.capture.is_dry_run:
                self.count += 1


_captured: weakref.WeakKeyDictionary[Any, collections.Counter[Tally]] = weakref.WeakKeyDictionary()


def _count_replay(action: str, graph: Any) -> None:
    if action == "capture_begin":
        _captured.pop(graph, None)
    elif action == "replay" and graph in _captured:
        for tally, count in _captured[graph].items():
            tally.count += count


class Transport:
    """Calling the group directly halves the host time of torch.distributed's functions. Dynamo traces only the latter.

    A collective writes behind autograd's back, so the in-place ones tell it.
    """

    overlaps = True
    """Whether several collectives may be under way at once."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self.size = group.size()
        self.tally = Tally()
        self._sum = dist.AllreduceOptions()
        self._gather = dist.distributed_c10d.AllgatherOptions()
        self._scatter = dist.ReduceScatterOptions()
        self._exchange = dist.AllToAllOptions()

    def all_reduce(self, x: Tensor) -> None:
        if is_compiling():
            # The graph of `dist.all_reduce`, which Intel's backend makes in-place, without its guards that run Python.
            x.copy_(_wait_for(_traced_sum(x, "sum", self._group.group_name)))
        else:
            self.start_all_reduce(x).wait()
            _increment_version((x,))

    def all_gather(self, output: Tensor, x: Tensor) -> None:
        self.start_all_gather(output, x).wait()

    def traced_all_gather(self, x: Tensor) -> Tensor:
        """For Dynamo, on a tensor of any shape. An output buffer would cost a copy in the next recipe."""
        return _functional_gather(x, 0, self._group)

    def reduce_scatter(self, output: Tensor, x: Tensor) -> None:
        if is_compiling():
            reduce_scatter_single(output, x, group=self._group)
        else:
            self.start_reduce_scatter(output, x).wait()

    def all_to_all(self, output: Tensor, x: Tensor) -> None:
        if is_compiling():
            dist.all_to_all_single(output, x, group=self._group)
        else:
            self.start_all_to_all(output, x).wait()

    def broadcast(self, x: Tensor, src: int) -> None:
        if is_compiling():
            x.copy_(functional.broadcast(x, src, self._group))
        else:
            self.start_broadcast(x, src).wait()
            _increment_version((x,))

    def start_all_reduce(self, x: Tensor) -> dist.Work:
        self.tally.add()
        return self._group.allreduce([x], self._sum)

    def start_all_gather(self, output: Tensor, x: Tensor) -> dist.Work:
        self.tally.add()
        return self._group._allgather_base(_for_gloo(output), _for_gloo(x), self._gather)

    def start_reduce_scatter(self, output: Tensor, x: Tensor) -> dist.Work:
        self.tally.add()
        return self._group._reduce_scatter_base(output, x, self._scatter)

    def start_all_to_all(self, output: Tensor, x: Tensor) -> dist.Work:
        self.tally.add()
        return self._group.alltoall_base(_for_gloo(output), _for_gloo(x), [], [], self._exchange)

    def start_broadcast(self, x: Tensor, src: int) -> dist.Work:
        self.tally.add()
        options = dist.BroadcastOptions()
        options.rootRank = src
        return self._group.broadcast([_for_gloo(x)], options)


class StockTransport(Transport):
    """Mode `off`: torch.distributed's blocking functions, one at a time."""

    overlaps = False

    def start_all_reduce(self, x: Tensor) -> dist.Work:
        return self._run(dist.all_reduce, x)

    def start_all_gather(self, output: Tensor, x: Tensor) -> dist.Work:
        return self._run(all_gather_single, output, x)

    def start_reduce_scatter(self, output: Tensor, x: Tensor) -> dist.Work:
        return self._run(reduce_scatter_single, output, x)

    def start_all_to_all(self, output: Tensor, x: Tensor) -> dist.Work:
        return self._run(dist.all_to_all_single, output, x)

    def start_broadcast(self, x: Tensor, src: int) -> dist.Work:
        return self._run(dist.broadcast, x, group_src=src)

    def _run(self, collective: Any, *tensors: Tensor, **options: Any) -> Any:
        self.tally.add()
        collective(*map(_for_gloo, tensors), group=self._group, **options)
        return _Finished()


class _Finished:
    def wait(self) -> None:
        pass


def _for_gloo(x: Tensor) -> Tensor:
    """gloo refuses some dtypes even where it would only move their bytes."""
    return x.view(torch.uint8) if x.dtype in _UNKNOWN_TO_GLOO and x.is_cpu else x


def release_at_exit(wrapper: Any) -> None:
    """Has `wrapper` let go of its `group`, if that is a destroyed gloo group, before Python shuts down.

    A gloo thread that is still freeing a collective's tensors by then aborts the process, and only freeing the group
    joins its threads.
    """
    if "gloo" in backend_of(wrapper.group):
        _wrappers().add(wrapper)


@functools.cache
def _wrappers() -> weakref.WeakSet[Any]:
    atexit.register(_release)
    return weakref.WeakSet()


def _release() -> None:
    for wrapper in list(_wrappers()):
        if not backend_of(wrapper.group):  # A later exit handler may still use an open one.
            vars(wrapper).clear()
