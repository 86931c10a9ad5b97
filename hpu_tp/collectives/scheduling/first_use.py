"""Notices the first use of a parameter's value, wherever that happens. A module's hooks miss uses outside it.

It takes two means. `watch` sees what Python does with the parameter itself, on any thread. `guard` sees each op on its
memory: through an older view, a constructor such as torch.tensor, a transform such as vmap, or TorchScript.
"""

import functools
import math
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack, _pop_mode, _push_mode
from torch.utils._pytree import tree_leaves

from hpu_tp import bridge

_PROPERTIES = ("device", "dtype", "grad", "grad_fn", "is_cpu", "is_leaf", "is_sparse", "layout", "ndim", "shape")
_METHODS = ("__len__", "dim", "element_size", "is_complex", "is_contiguous", "is_floating_point", "numel", "size")
# These leave the value alone. `zero_grad` in particular must not end the overlap.
_IGNORED = frozenset(
    [getattr(Tensor, name).__get__ for name in (*_PROPERTIES, "requires_grad")]
    + [getattr(Tensor, name) for name in _METHODS]
    + [Tensor.grad.__set__]  # type: ignore[union-attr]
)

# Both by the id of a watched parameter. The weak reference removes the entries of one that is dropped unused.
_callbacks: dict[int, dict[object, Callable[[], None]]] = {}
_references: dict[int, weakref.ref[Tensor]] = {}


def _before_use(cls: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    used = [] if function in _IGNORED else [x for x in tree_leaves((args, kwargs)) if id(x) in _callbacks]
    if not used:
        return cls.__bases__[0].__torch_function__(function, types, args, kwargs)
    for parameter in used:
        for watcher, callback in list(_callbacks.get(id(parameter), {}).items()):
            callback()  # If it fails, the next use must not go through either.
            unwatch(parameter, watcher)
    return function(*args, **kwargs)


@functools.cache
def _watched_class(original: Any) -> type:
    """A parameter has this class until it is used. The object stays the same, so its holders notice nothing."""
    uncompiled = torch.compiler.disable(_before_use)

    def torch_function(cls: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = uncompiled(cls, function, types, args, kwargs)  # Dynamo 2.7 must be able to enter this method.
        # nn.Parameter takes this class for a custom tensor, and insists that `detach` keeps the type.
        return _rewrapped(original, result) if function is Tensor.detach else result

    members: dict[str, Any] = {
        "__torch_function__": classmethod(torch_function),
        "__new__": lambda cls, *args, **kwargs: original(*args, **kwargs),  # A copy is not watched.
    }
    if original.__getattribute__ is not Tensor.__getattribute__:
        # The lazy bridge's parameter class answers every look-up of __torch_function__ with its own.
        members["__getattribute__"] = lambda self, name: (
            type(self).__torch_function__ if name == "__torch_function__" else original.__getattribute__(self, name)
        )
    return type(original.__name__, (original,), members)


def _rewrapped(original: Any, detached: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return detached
    caller = sys._getframe(2).f_code
    is_constructor = caller.co_name == "__new__" and caller.co_filename == nn.parameter.__file__
    return original(detached, requires_grad=False) if is_constructor else detached


def watch(parameter: Tensor, watcher: object, callback: Callable[[], None]) -> None:
    """Calls `callback` before the parameter is next read or written. Neither it nor `watcher` may refer to the
    parameter, which could then never be freed."""
    key = id(parameter)
    if key not in _callbacks:
        parameter.__class__ = _watched_class(type(parameter))
        _references[key] = weakref.ref(parameter, lambda _: _forget(key))
    _callbacks.setdefault(key, {})[watcher] = callback


def unwatch(parameter: Tensor, watcher: object) -> None:
    callbacks = _callbacks.get(id(parameter), {})
    if callbacks.pop(watcher, None) is not None and not callbacks:
        _forget(id(parameter))
        parameter.__class__ = type(parameter).__bases__[0]


def _forget(key: int) -> None:
    del _references[key], _callbacks[key]


class Unfinished(Protocol):
    def finish(self) -> None:
        """Calls `unguard` before it touches the tensors."""


_guarded: weakref.WeakKeyDictionary[Unfinished, set[object]] = weakref.WeakKeyDictionary()
_known: set[int] = set()  # The guarded parameters themselves, and what has been computed since.
_A_VIEW, _ANY_OLDER = "an older view", "any older tensor"


class _Guard(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _guarded:
            return op(*args, **(kwargs or {}))
        touched = _signs(tree_leaves((args, kwargs)), _signs_of_operand)
        for unfinished in [each for each, signs in _guarded.items() if not touched.isdisjoint(signs)]:
            unfinished.finish()
        results = op(*args, **(kwargs or {}))
        _known.update(_signs(tree_leaves(results), lambda x: [x._cdata]))
        return results


def guard(parameters: Mapping[Any, Sequence[Tensor]]) -> None:
    """Finishes each Unfinished before this thread's next op on the memory of one of its parameters."""
    _known.clear()
    for unfinished, own in parameters.items():
        _guarded[unfinished] = _signs(own, _signs_of_parameter)
        _known.update(_signs(own, lambda x: [x._cdata]))
    if parameters and not _is_guarding():
        _restack(_Guard())


def unguard(unfinished: Unfinished | None = None) -> None:
    if unfinished is not None:
        _guarded.pop(unfinished, None)
    if not _guarded and _is_guarding():
        _restack()


def finish_guarded(model: nn.Module, *hook_arguments: object) -> None:
    """A forward hook that runs once. The guard slows every op, so an unused parameter must not keep it there."""
    if not torch.compiler.is_compiling():
        for unfinished in list(_guarded):
            unfinished.finish()
        release(model)


def release(model: nn.Module) -> None:
    unguard()
    for key in [key for key, hook in model._forward_hooks.items() if hook is finish_guarded]:
        del model._forward_hooks[key]


def has_host_alias(parameter: Tensor) -> bool:
    """Such an alias can be read with no op at all: by NumPy, `tolist` or `torch.save`. torch 2.7 cannot count them."""
    count = getattr(torch._C, "_storage_Use_Count", lambda storage: math.inf)
    with torch._C.DisableTorchFunction():
        return parameter.is_cpu and count(parameter.untyped_storage()._cdata) > 2  # The storage object counts too.


def _signs(values: Sequence[Any], signs_of: Callable[[Tensor], Sequence[Any]]) -> set[Any]:
    """A sign is a fact about a tensor that its aliases share. An operand with a parameter's sign may be its alias."""
    with torch._C.DisableTorchFunction():
        return {sign for x in values if isinstance(x, Tensor) and torch._C._has_storage(x) for sign in signs_of(x)}


def _signs_of_parameter(x: Tensor) -> list[object]:
    """The lazy bridge swaps storages, so there an alias is told by its looks. A false alarm only ends the overlap."""
    if not _is_lazy(x):
        return [x.untyped_storage()._cdata]
    return [x._cdata, (x.shape, x.dtype), _ANY_OLDER if bridge.is_view(x) else _A_VIEW]


def _signs_of_operand(x: Tensor) -> list[object]:
    if not _is_lazy(x):
        return [x.untyped_storage()._cdata]
    if x._cdata in _known:
        return [x._cdata]
    return [_ANY_OLDER, _A_VIEW if bridge.is_view(x) else (x.shape, x.dtype)]


def _is_lazy(x: Tensor) -> bool:
    return x.device.type == "hpu" and bridge.state() is not bridge.State.EAGER


def _is_guarding() -> bool:
    return any(isinstance(mode, _Guard) for mode in _get_current_dispatch_mode_stack())


def _restack(*lowest: _Guard) -> None:
    """The guard lies below other modes, since each of them pops the top one when it ends."""
    others = [_pop_mode() for _ in _get_current_dispatch_mode_stack()]
    for mode in (*lowest, *(mode for mode in reversed(others) if not isinstance(mode, _Guard))):
        _push_mode(mode)
