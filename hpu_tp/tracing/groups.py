"""Sees every collective at the process group, whichever function of torch.distributed issued it."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from hpu_tp import bridge, kinds
from hpu_tp.hooks import Interception, through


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


def intercept_waits(around: AroundWait) -> AbstractContextManager[None]:
    """Routes each wait on a collective through `around(work, wait)`, which must return what `wait()` gives."""
    return _waits.listening(around)


def _interception_of(base: type, wrappers: dict[str, Callable[[Any], Any]]) -> Interception[Any]:
    """Of methods of a class and of all its subclasses. The bridge may bring more of those when it loads."""

    def patch(kind: Any = base) -> None:
        for name in wrappers.keys() & vars(kind).keys():
            interception.patch(kind, name, wrappers[name])
        for subclass in kind.__subclasses__():
            patch(subclass)

    def install() -> None:
        patch()
        bridge.when_loaded(patch)

    interception: Interception[Any] = Interception(install)
    return interception


def _intercepted(kind: str, inputs: int | None, outputs: int | None, method: Callable[..., Any]) -> Callable[..., Any]:
    def call_through_listeners(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        arguments = (*args, *kwargs.values())
        call = Call(kind, group, _tensors_at(arguments, inputs), _tensors_at(arguments, outputs), arguments)
        return through(_groups.listeners, functools.partial(method, group, *args, **kwargs), call)

    return call_through_listeners


def _tensors_at(arguments: tuple[Any, ...], position: int | None) -> list[torch.Tensor]:
    return [] if position is None else tensors_in(arguments[position])


def tensors_in(nested: Any) -> list[torch.Tensor]:
    if isinstance(nested, torch.Tensor):
        return [nested]
    if isinstance(nested, list | tuple):
        return [tensor for item in nested for tensor in tensors_in(item)]
    return []


def _intercepted_wait(method: Callable[..., Any]) -> Callable[..., Any]:
    def wait_through_listeners(work: dist.Work, *args: Any, **kwargs: Any) -> Any:
        wait = functools.partial(method, work, *args, **kwargs)
        if id(work) in _being_awaited:  # `wait` may call `synchronize`.
            return wait()
        _being_awaited.add(id(work))
        try:
            return through(_waits.listeners, wait, work)
        finally:
            _being_awaited.discard(id(work))

    return wait_through_listeners


_being_awaited: set[int] = set()
_waits = _interception_of(dist.Work, dict.fromkeys(("wait", "synchronize"), _intercepted_wait))
_groups = _interception_of(
    dist.ProcessGroup, {name: functools.partial(_intercepted, *at) for name, at in _METHODS.items()}
)
