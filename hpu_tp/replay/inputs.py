"""Turns what differs from call to call into a list of live values, and a key for all that guards could ask of them."""

import collections
import contextlib
import enum
import functools
import gc
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from hpu_tp.replay.flatten import autocast_devices
from hpu_tp.replay.snapshots import MISSING
from hpu_tp.replay.watch import SCALARS, Watch, has_readable_state, has_slots, is_library

_MOST_VALUES = 1024  # Beyond this, a key would cost more than the guards.


class NotReplayableError(Exception):
    """The message completes "It keeps its guards, because"."""


class Inputs:
    """`values` are the live tensors and mutable containers. Calls with equal keys have them in the same order."""

    __slots__ = ("key", "owner", "positions", "shared_values", "values", "watch")

    def __init__(self, watch: Watch, owner: int, shared: "Inputs | None" = None) -> None:
        self.watch, self.owner = watch, owner
        self.key: list[Any] = []
        self.values: list[Any] = shared.values.copy() if shared else []
        self.positions: dict[int, int] = shared.positions.copy() if shared else {}
        self.shared_values = len(self.values)

    def add(self, items: Iterable[Any]) -> None:
        note, values, positions = self.key.append, self.values, self.positions
        for item in items:
            kind = type(item)
            if item is None or kind is bool or kind is str:
                note(item)
            elif (ident := id(item)) in positions:
                note((positions[ident],))
            elif kind is torch.Tensor or kind is torch.nn.Parameter:
                if item.layout is not torch.strided or item.is_nested:
                    raise NotReplayableError("it is given a sparse or nested tensor")
                positions[ident] = len(values)
                values.append(item)
                note(
                    (
                        item.shape,
                        item.stride(),
                        item.dtype,
                        item.device,
                        item.requires_grad,
                        item.is_inference(),
                        item.is_conj(),
                        kind,
                        # A graph takes one tensor for both uses if the layer holds this one too.
                        ident in self.watch.owners and ident,
                    )
                )
            else:
                self._add_other(item, kind)

    def _add_other(self, item: Any, kind: type) -> None:
        note = self.key.append
        if kind in SCALARS:
            note((kind, repr(item) if kind in (float, complex) else item))  # 0.0 equals -0.0, and NaN nothing.
        elif item is MISSING or isinstance(item, enum.Enum | type):
            note((kind, item))
        elif self.watch.holds_still(item, self.owner):
            note((kind, id(item)))
        elif isinstance(item, torch.Tensor):
            raise NotReplayableError(f"it is given a {kind.__name__}, and not a plain tensor")
        elif isinstance(item, tuple):
            note((kind, len(item)))
            self.add(item)
        elif kind is slice:
            note(kind)
            self.add((item.start, item.stop, item.step))
        elif self.watch.inert(item):
            note(kind)
        elif isinstance(item, dict | list | set | collections.deque | types.CellType) or has_readable_state(item):
            self._add_container(item, kind)
        elif _is_stateless(item):
            note((kind, item))
        else:
            raise NotReplayableError(f"it is given a {kind.__name__}, whose contents cannot be compared")

    def _add_container(self, item: Any, kind: type) -> None:
        self.positions[id(item)] = len(self.values)
        self.values.append(item)
        parts = held_by(item)
        if len(self.key) + len(parts) > _MOST_VALUES:
            raise NotReplayableError(f"its inputs hold more than {_MOST_VALUES} values")
        self.key.append((kind, tuple(item) if isinstance(item, dict) else None, len(parts)))
        self.add(parts)


def _is_stateless(item: Any) -> bool:
    if isinstance(item, types.FunctionType | types.BuiltinFunctionType):
        return is_library(item.__module__)
    return not callable(item) and type(item).__hash__ is object.__hash__  # A handle, such as a process group.


def held_by(container: Any) -> list[Any]:
    attributes = [vars(container)] if hasattr(container, "__dict__") else []
    if isinstance(container, dict):
        return [*container.values(), *attributes]
    if attributes and not isinstance(container, list | set | collections.deque) and not has_slots(container):
        return attributes
    return list(container) if isinstance(container, list | tuple) else gc.get_referents(container)


def thread_modes() -> tuple[Any, ...]:
    """The modes that a model may well switch between two layers."""
    autocast = [torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in autocast_devices()]
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), *autocast


def torch_state() -> object:
    """Stands for all of torch's global state that Dynamo guards.

    Much of that state has no getter, so this asks Dynamo: it calls a trivial function that is compiled anew for each
    state, and whose compiled form only says which one it is.
    """
    canary, operand = _canary()
    if torch.is_grad_enabled():
        raise NotReplayableError("gradients are on: call the model under torch.no_grad() or torch.inference_mode()")
    if torch.overrides.has_torch_function((operand,)):
        raise NotReplayableError("a torch function mode, such as a default device, is on")
    with contextlib.suppress(RuntimeError):  # The stance forbids compiling.
        if not isinstance(token := canary(operand), torch.Tensor):
            return token
    raise NotReplayableError("torch.compile is not running compiled code")


@functools.cache
def _canary() -> tuple[Callable[[torch.Tensor], Any], torch.Tensor]:
    def backend(graph: object, example_inputs: object) -> Callable[..., Any]:
        results = (object(),)
        return lambda *_: results

    def torch_state(operand: torch.Tensor) -> torch.Tensor:
        return operand.t()

    with torch.inference_mode(False):
        return torch.compile(torch_state, backend=backend, dynamic=False), torch.empty(0, device="cpu")
