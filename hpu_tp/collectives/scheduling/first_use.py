"""Notices the first use of a parameter's value, wherever that happens. A module's hooks miss uses outside it."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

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
        return uncompiled(cls, function, types, args, kwargs)  # Dynamo 2.7 must be able to enter this method.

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
