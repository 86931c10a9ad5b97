"""torch's functional collectives, which reach a Gaudi's process group from C++, past any patch of it."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal

import torch
import torch.distributed as dist

from hpu_tp import kinds
from hpu_tp.hooks import Interception, through
from hpu_tp.tracing.groups import Around, Call

Makes = Literal["clone", "empty", ""]

# The kind, and what the op makes for each output. The others write to their input, or to `out`.
_OPS: dict[str, tuple[str, Makes]] = {
    "all_reduce": (kinds.ALL_REDUCE, "clone"),
    "all_reduce_": (kinds.ALL_REDUCE, ""),
    "all_reduce_coalesced": (kinds.ALL_REDUCE, "clone"),
    "all_reduce_coalesced_": (kinds.ALL_REDUCE, ""),
    "all_gather_into_tensor": (kinds.ALL_GATHER, "empty"),
    "all_gather_into_tensor_out": (kinds.ALL_GATHER, ""),
    "all_gather_into_tensor_coalesced": (kinds.ALL_GATHER, "empty"),
    "reduce_scatter_tensor": (kinds.REDUCE_SCATTER, "empty"),
    "reduce_scatter_tensor_out": (kinds.REDUCE_SCATTER, ""),
    "reduce_scatter_tensor_coalesced": (kinds.REDUCE_SCATTER, "empty"),
    "all_to_all_single": (kinds.ALL_TO_ALL, "empty"),
    "broadcast": (kinds.BROADCAST, "clone"),
    "broadcast_": (kinds.BROADCAST, ""),
}
OPS = {f"_c10d_functional::{name}": facts for name, facts in _OPS.items()}


def call_of(name: str, args: Any, kwargs: Any) -> tuple[Call, Makes]:
    kind, makes = OPS[name]
    inputs = list(args[0]) if isinstance(args[0], list | tuple) else [args[0]]
    outputs = []
    if not makes:
        outputs = [kwargs["out"]] if "out" in kwargs else inputs
    group = args[-1]
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    return Call(kind, group, inputs, outputs, args), makes


def intercept_calls(around: Around) -> AbstractContextManager[None]:
    """Routes each call from Python through `around(call, issue)`, for where a dispatch mode would be in the way."""
    return _interception.listening(around)


def _install() -> None:
    for name in _OPS:
        if packet := getattr(torch.ops._c10d_functional, name, None):  # Older torch lacks some.
            for op in (packet, packet.default):
                _interception.patch(op, "_op", functools.partial(_Intercepted, f"_c10d_functional::{name}"))


class _Intercepted:
    """It hashes as the function that it replaces, since an op takes its own hash from that."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._name = name
        self._function = function

    def __hash__(self) -> int:
        return hash(self._function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        issue = functools.partial(self._function, *args, **kwargs)
        if not _interception.listeners or torch._guards.TracingContext.try_get() is not None:
            return issue()
        return through(_interception.listeners, issue, call_of(self._name, args, kwargs)[0])


_interception: Interception[Around] = Interception(_install)
