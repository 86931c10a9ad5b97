"""The Python state that a capture reads once, and that no replay looks at again."""

import functools
import weakref
from collections import ChainMap
from collections.abc import Collection, Iterator
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from hpu_tp.analysis import events as ev
from hpu_tp.tracing.locations import user_frame
from hpu_tp.tracing.recorder import Recorder

State = dict[str, Any]
"""By path, such as `self.layer.scale`: a plain value, or a weak reference to a tensor."""

WRAPPER = "wrapped_hpugraph_forward"  # The bridge's function that captures and replays.
_PLAIN = (int, float, str, type(None))
_MOST_ITEMS, _MOST_DEPTH, _LARGEST_HOST_TENSOR = 1024, 16, 2**16


def state_of(function: Any, arguments: list[tuple[str, Any]]) -> State:
    """What the function can reach through its module, closure and globals, and through objects that it is given."""
    state: State = {}
    seen: set[int] = set()

    def walk(path: str, value: Any, depth: int, open_objects: bool) -> None:
        if isinstance(value, Tensor):
            state[path] = weakref.ref(value)
        elif isinstance(value, _PLAIN):
            state[path] = value
        elif depth < _MOST_DEPTH and id(value) not in seen:
            seen.add(id(value))
            is_code = isinstance(value, FunctionType | MethodType | functools.partial)
            parts = _code_parts(value) if is_code else _data_parts(path, value, open_objects)
            for name, part in parts:
                walk(name, part, depth + 1, is_code)

    for path, value in [("", function), *arguments]:
        walk(path, value, 0, True)
    return state


def _code_parts(function: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(function, functools.partial):
        yield from (("", part) for part in (function.func, *function.args))
    elif isinstance(function, MethodType):
        yield from (("self", function.__self__), ("", function.__func__))
    else:
        code, variables = function.__code__, function.__globals__
        yield from ((name, variables[name]) for name in code.co_names if name in variables)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                yield name, cell.cell_contents
            except ValueError:
                continue  # It is not assigned yet.


def _data_parts(path: str, value: Any, open_objects: bool) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.nn.Module):
        own = {name: part for name, part in vars(value).items() if not (name.startswith("_") and "hook" in name)}
        own.pop("forward", None)
        for group in ("_parameters", "_buffers", "_modules"):
            own |= own.pop(group)
        yield from ((f"{path}.{name}", part) for name, part in own.items())
    elif isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        if len(value) <= _MOST_ITEMS:
            yield from ((f"{path}[{key}]", part) for key, part in items)
    elif open_objects and not isinstance(value, type | type(torch)):
        yield from ((f"{path}.{name}", part) for name, part in getattr(value, "__dict__", {}).items())


class Frozen:
    """What one capture has read on the host. It keeps none of the program's tensors alive."""

    def __init__(self, state: State, recorder: Recorder, first: "Frozen | None" = None) -> None:
        """A model has hundreds of graphs, so each keeps only what differs from its function's `first` capture."""
        self._recorder = recorder
        shared: ChainMap[str, Any] = first.state if first else ChainMap()
        own = {path: value for path, value in state.items() if path not in shared or differs(shared[path], value)}
        numbers = {path: self._number(value) for path, value in own.items()}  # The tensors may die.
        self.state: ChainMap[str, Any] = shared.new_child(own)
        self._numbers: ChainMap[str, ev.TensorId] = (first._numbers if first else ChainMap()).new_child(numbers)
        self.assigned: dict[str, ev.TensorId] = {}
        self._codes: set[CodeType] = set()
        self._names: dict[str, ev.At] = {}  # Those that the captured code uses.
        self._host: dict[int, tuple[weakref.ref[Tensor], Tensor, ev.At]] = {}

    def note_code(self, code: CodeType | None, at: ev.At) -> None:
        if code is not None and code not in self._codes:
            self._codes.add(code)
            self._names = dict.fromkeys(code.co_names + code.co_freevars, at) | self._names

    def note_op(self, args: Any, at: ev.At) -> None:
        frame: FrameType | None = user_frame()[0]
        while self.state and frame is not None and frame.f_code.co_name != WRAPPER:
            self.note_code(frame.f_code, at)
            frame = frame.f_back
        for one in tree_leaves(args):
            is_watched = type(one) is Tensor and one.is_cpu and one.numel() <= _LARGEST_HOST_TENSOR
            if is_watched and (id(one) not in self._host or self._host[id(one)][0]() is not one):
                self._host[id(one)] = weakref.ref(one), one.clone(), at

    def note_assignments(self, after: State) -> set[str]:
        """Gives the paths that the function has set."""
        paths = {path for path, value in after.items() if differs(self.state.get(path), value)}
        self.assigned = {path: number for path in sorted(paths) if (number := self._number(after[path]))}
        return paths

    def reached(self, numbers: Collection[ev.TensorId]) -> tuple[ev.TensorId, ...]:
        """Those of the tensors that the captured code can also get by name."""
        return tuple({number for path, number in self._numbers.items() if number in numbers and self._use_of(path)})

    def changes(self, now: State, own: set[str], host_tensors: bool) -> Iterator[ev.Changed | ev.Unassigned]:
        """`own` are paths that the function sets itself, so that their values between calls mean nothing."""
        replacements = {}
        for path, old in self.state.items():
            new = now.get(path, old)
            if type(old) is weakref.ref and old is not new:  # A tensor has one plain weak reference at a time.
                replacements[id(old)] = new() if type(new) is weakref.ref else None
                if number := self._numbers[path] or self._number(old):
                    yield ev.Changed(f"{path} was replaced", number, self._number(new), 0)
            elif differs(old, new) and path not in own and (at := self._use_of(path)):
                became = "a tensor" if type(new) is weakref.ref else repr(new)
                yield ev.Changed(f"{path} changed from {old!r} to {became}"[:200], 0, 0, at)
        for path, captured in self.assigned.items():
            if holds := self._number(now.get(path)):
                yield ev.Unassigned(captured, holds)
        if not host_tensors:
            return
        for reference, values, at in self._host.values():
            tensor = replacements.get(id(reference), reference())
            if tensor is not None and not _same_values(tensor, values):
                yield ev.Changed("a tensor on the host changed", 0, 0, at)

    def _number(self, value: Any) -> ev.TensorId:
        return self._recorder.find(value()) if type(value) is weakref.ref else 0

    def _use_of(self, path: str) -> ev.At:
        return self._names.get(path.partition("[")[0].rpartition(".")[2], 0)


def differs(old: Any, new: Any) -> bool:
    if weakref.ref in (type(old), type(new)):
        return old is not new
    return old != new and repr(old) != repr(new)  # NaN equals nothing.


def _same_values(tensor: Tensor, values: Tensor) -> bool:
    if not tensor.is_cpu or (tensor.dtype, tensor.shape) != (values.dtype, values.shape):
        return False
    return bool(((tensor == values) | ((tensor != tensor) & (values != values))).all())
