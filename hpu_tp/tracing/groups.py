"""Sees every collective at the process group, whichever function of torch.distributed issued it."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from hpu_tp import bridge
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
    "allreduce": ("all_reduce", 0, 0),
    "allreduce_coalesced": ("all_reduce", 0, 0),
    "allgather": ("all_gather_list", 1, 0),
    "allgather_coalesced": ("all_gather_list", 1, 0),
    "_allgather_base": ("all_gather", 1, 0),
    "all_gather_single": ("all_gather", 1, 0),
    "allgather_into_tensor_coalesced": ("all_gather", 1, 0),
    "all_gather_single_coalesced": ("all_gather", 1, 0),
    "reduce_scatter": ("reduce_scatter_list", 1, 0),
    "_reduce_scatter_base": ("reduce_scatter", 1, 0),
    "reduce_scatter_single": ("reduce_scatter", 1, 0),
    "reduce_scatter_tensor_coalesced": ("reduce_scatter", 1, 0),
    "reduce_scatter_single_coalesced": ("reduce_scatter", 1, 0),
    "alltoall": ("all_to_all_list", 1, 0),
    "alltoall_base": ("all_to_all", 1, 0),
    "all_to_all_single": ("all_to_all", 1, 0),
    "broadcast": ("broadcast", 0, 0),
    "reduce": ("reduce", 0, 0),
    "gather": ("gather", 1, 0),
    "scatter": ("scatter", 1, 0),
    "send": ("send", 0, None),
    "recv": ("recv", None, 0),
    "recv_anysource": ("recv", None, 0),
    "barrier": ("barrier", None, None),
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
