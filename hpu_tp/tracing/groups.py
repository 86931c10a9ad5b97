"""Sees every collective at the process group, whichever function of torch.distributed issued it."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from hpu_tp import bridge, kinds
from hpu_tp.hooks import Interception


class Call(NamedTuple):
    """A listener must not keep this: a tensor that stays referenced becomes an output of the lazy graph."""

    kind: str
    group: dist.ProcessGroup
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    arguments: tuple[Any, ...]


Around = Callable[[Call, Callable[[], Any]], Any]
AroundWait = Callable[[dist.Work, Callable[[], Any]], Any]

# method: (kind, position of the inputs, position of the outputs). torch 2.13 added the *_single names.
_METHODS: dict[str, tuple[str, int | None, int | None]] = {
    "allreduce": (kinds.ALL_REDUCE, 0, 0),
    "allreduce_coalesced": (kinds.ALL_REDUCE, 0, 0),
    "allgather": (kinds.ALL_GATHER_LIST, 1, 0),
    "allgather_coalesced": (kinds.ALL_GATHER_LIST, 1, 0),
    "_allgather_base": (kinds.ALL_GATHER, 1, 0),
    "all_gather_single": (kinds.ALL_GATHER, 1, 0),
    "allgather_into_tensor_coalesced": (kinds.ALL_GATHER, 1, 0),
    "all_gather_single_coalesced": (kinds.ALL_GATHER, 1, 0),
    "reduce_scatter": (kinds.REDUCE_SCATTER_LIST, 1, 0),
    "_reduce_scatter_base": (kinds.REDUCE_SCATTER, 1, 0),
    "reduce_scatter_single": (kinds.REDUCE_SCATTER, 1, 0),
    "reduce_scatter_tensor_coalesced": (kinds.REDUCE_SCATTER, 1, 0),
    "reduce_scatter_single_coalesced": (kinds.REDUCE_SCATTER, 1, 0),
    "alltoall": (kinds.ALL_TO_ALL_LIST, 1, 0),
    "alltoall_base": (kinds.ALL_TO_ALL, 1, 0),
    "all_to_all_single": (kinds.ALL_TO_ALL, 1, 0),
    "broadcast": (kinds.BROADCAST, 0, 0),
    "reduce": (kinds.REDUCE, 0, 0),
    "gather": (kinds.GATHER, 1, 0),
    "scatter": (kinds.SCATTER, 1, 0),
    "send": (kinds.SEND, 0, None),
    "recv": (kinds.RECV, None, 0),
    "recv_anysource": (kinds.RECV, None, 0),
    "barrier": (kinds.BARRIER, None, None),
}


def intercept_collectives(around: Around) -> AbstractContextManager[None]:
    """Routes each collective through `around(call, issue)`, which must return the Work that `issue()` gives."""
    return _groups.listening(around)


def _install() -> None:
    _patch_groups()
    bridge.when_loaded(_patch_groups)  # A backend may bring a subclass of its own.


def _patch_groups(group_class: Any = dist.ProcessGroup) -> None:
    for name in _METHODS.keys() & vars(group_class).keys():
        _groups.patch(group_class, name, functools.partial(_intercepted, *_METHODS[name]))
    for subclass in group_class.__subclasses__():
        _patch_groups(subclass)


def _intercepted(kind: str, inputs: int | None, outputs: int | None, method: Callable[..., Any]) -> Callable[..., Any]:
    def call_through_listeners(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        arguments = (*args, *kwargs.values())
        call = Call(kind, group, _tensors_at(arguments, inputs), _tensors_at(arguments, outputs), arguments)
        issue = functools.partial(method, group, *args, **kwargs)
        for around in _groups.listeners:
            issue = functools.partial(around, call, issue)
        return issue()

    return call_through_listeners


def _tensors_at(arguments: tuple[Any, ...], position: int | None) -> list[torch.Tensor]:
    return [] if position is None else list(_flatten(arguments[position]))


def _flatten(nested: Any) -> Iterator[torch.Tensor]:
    if isinstance(nested, torch.Tensor):
        yield nested
    else:
        for item in nested:
            yield from _flatten(item)


_groups: Interception[Around] = Interception(_install)


def intercept_waits(around: AroundWait) -> AbstractContextManager[None]:
    """Routes each wait on a collective through `around(work, wait)`, which must return what `wait()` gives."""
    return _waits.listening(around)


def _install_waits() -> None:
    _patch_works()
    bridge.when_loaded(_patch_works)


def _patch_works(work_class: Any = dist.Work) -> None:
    for name in {"wait", "synchronize"} & vars(work_class).keys():
        _waits.patch(work_class, name, _intercepted_wait)
    for subclass in work_class.__subclasses__():
        _patch_works(subclass)


def _intercepted_wait(method: Callable[..., Any]) -> Callable[..., Any]:
    def wait_through_listeners(work: dist.Work, *args: Any, **kwargs: Any) -> Any:
        wait = functools.partial(method, work, *args, **kwargs)
        if id(work) in _being_awaited:  # `wait` may call `synchronize`.
            return wait()
        for around in _waits.listeners:
            wait = functools.partial(around, work, wait)
        _being_awaited.add(id(work))
        try:
            return wait()
        finally:
            _being_awaited.discard(id(work))

    return wait_through_listeners


_being_awaited: set[int] = set()
_waits: Interception[AroundWait] = Interception(_install_waits)
