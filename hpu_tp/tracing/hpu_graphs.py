"""Records HPU graphs: their captures and replays, what they are given and return, and the wrapper's key."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hpu_tp import bridge
from hpu_tp.analysis import events as ev
from hpu_tp.hooks import Interception, through
from hpu_tp.tracing.forms import Forms, tensor_text
from hpu_tp.tracing.frozen_state import WRAPPER, Frozen, State, state_of
from hpu_tp.tracing.identities import Identities
from hpu_tp.tracing.locations import Locations, user_frame
from hpu_tp.tracing.recorder import Recorder, now

_REPLAYS = ("replay", "replayV2", "replayV3", "replay_with_inputs")
_MEMORY: dict[str, Any] = {
    "mark_user_inputs": "mark_inputs",
    "mark_user_outputs": "mark_outputs",
    "clear_inputs": "clear_inputs",
}
_METHODS = ("reset", "capture_begin", "capture_end", *_REPLAYS, *_MEMORY)
_WRAPPERS_OWN = ("warmup_mode", "bypass_hpu_graphs", "cache_tensors_list")
_FROZEN = "_hpu_tp_frozen"  # It lives on the graph, and so no longer than that.


@dataclass
class _Wrapped:
    own_paths: set[str] = field(default_factory=set)
    first_capture: Frozen | None = None


@dataclass
class _RunningCall:
    state: State
    function: _Wrapped
    capture: Frozen | None = None
    graph: int = 0
    assigned: list[ev.TensorId] = field(default_factory=list)


@dataclass
class _RunningCapture:
    graph: int
    destroyed_at: list[tuple[str, int]] = field(default_factory=list)


class GraphRecorder:
    def __init__(
        self, recorder: Recorder, locations: Locations, forms: Forms, begin_step: Callable[[str], None]
    ) -> None:
        self.capture: _RunningCapture | None = None
        self._recorder = recorder
        self._locations = locations
        self._forms = forms
        self._begin_step = begin_step
        self._graphs = Identities()
        self._functions = Identities()
        self._wrapped: dict[int, _Wrapped] = {}
        self._calls: list[_RunningCall] = []
        self._inside_method = False

    def listening(self) -> contextlib.AbstractContextManager[None]:
        return _interception.listening(self)

    def around_method(self, name: str, graph: Any, arguments: list[Any], run: Callable[[], Any]) -> Any:
        if self._inside_method or not self._recorder.is_listening():
            return run()
        if name == "reset":
            self._note_reset()
            return run()
        self._record_method(name, graph, arguments)
        self._inside_method = True
        try:
            return run()
        finally:
            self._inside_method = False

    def around_call(self, function: Any, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        if not self._recorder.is_listening():
            return run()
        number = self._functions.find(function) or self._functions.add(function)
        owner = getattr(function, "__self__", None)
        name = getattr(function, "__name__", "function") if owner is None else type(owner).__name__
        self._begin_step(f"{name} graphs-{number}")
        if kwargs.get("bypass_hpu_graphs"):
            return run()
        named = [(f"argument {index}", value) for index, value in enumerate(args)]
        leaves = list(_leaves(named + [item for item in kwargs.items() if item[0] not in _WRAPPERS_OWN]))
        objects = [(path, value) for path, value in leaves if hasattr(value, "__dict__") and not torch.is_tensor(value)]
        arguments = self._numbers(value for _, value in leaves if isinstance(value, Tensor))
        form = self._forms.number(tuple(f"{path} = {_key_text(value)}" for path, value in leaves))
        warmup_mode, at = bool(kwargs.get("warmup_mode")), self._locations.here()
        self._recorder.emit(ev.GraphCall(number, form, arguments, warmup_mode, at))
        call = _RunningCall(state_of(function, objects), self._wrapped.setdefault(number, _Wrapped()))
        self._calls.append(call)
        results: list[Tensor] = []
        try:
            return _renamed(run(), results)
        finally:
            self._calls.pop()
            if call.capture:
                call.capture.note_code(getattr(function, "__code__", None), at)  # It may have run no op.
                call.function.own_paths.update(call.capture.note_assignments(state_of(function, objects)))
                call.assigned += call.capture.assigned.values()
                if reached := call.capture.reached(set(arguments) - {0}):
                    self._recorder.emit(ev.GraphMemory("reach", call.graph, reached, at))
            self._recorder.emit(ev.GraphReturn((*self._numbers(results), *call.assigned)))

    def _record_method(self, name: str, graph: Any, arguments: list[Any]) -> None:
        number, at = self._graphs.find(graph) or self._graphs.add(graph), self._locations.here()
        if name in _MEMORY:
            self._recorder.emit(ev.GraphMemory(_MEMORY[name], number, self._numbers(*arguments[:1]), at))
        elif name == "capture_begin":
            self._begin_capture(graph, number)
            self._recorder.emit(ev.Graph("capture_begin", number, at, now(), dry_run=any(arguments[:1])))
        elif name == "capture_end":
            self._end_capture()
            self._recorder.emit(ev.Graph("capture_end", number, at, now()))
        else:
            self._record_replay(name, graph, number, arguments)

    def _begin_capture(self, graph: Any, number: int) -> None:
        self.capture = _RunningCapture(number)
        if self._calls:
            call = self._calls[-1]
            call.graph = number
            frozen = Frozen(call.state, self._recorder, call.function.first_capture)
            call.capture = frozen
            call.function.first_capture = call.function.first_capture or frozen
        else:
            frozen = Frozen({}, self._recorder)
        setattr(graph, _FROZEN, frozen)
        self._recorder.before_op = lambda args: frozen.note_op(args, self._locations.here())

    def _end_capture(self) -> None:
        capture = self.capture
        self.capture = None
        self._recorder.before_op = None
        if capture is not None:
            for file, line in capture.destroyed_at:
                at = self._locations.number(file, line, "", False)
                self._recorder.emit(ev.GraphMemory("destroy", capture.graph, (), at))

    def _note_reset(self) -> None:
        """The collector calls this at any moment, even in the middle of writing an event."""
        if self.capture is not None:
            frame, _ = user_frame()
            self.capture.destroyed_at.append((frame.f_code.co_filename, frame.f_lineno))

    def _record_replay(self, name: str, graph: Any, number: int, arguments: list[Any]) -> None:
        at, call = self._locations.here(), self._calls[-1] if self._calls else None
        if call is None:
            self._begin_step(f"graph {number}")
        if (frozen := getattr(graph, _FROZEN, None)) and not (call and call.capture):
            state, own = (call.state, call.function.own_paths) if call else ({}, set())
            for change in frozen.changes(state, own, host_tensors=name != "replay_with_inputs"):
                if call and isinstance(change, ev.Unassigned) and change.holds == change.captured:
                    call.assigned.append(change.holds)
                else:
                    self._recorder.emit(change)
        given: tuple[ev.TensorId, ...] = ()
        if name == "replayV2":
            self._recorder.emit(ev.GraphMemory("mark_inputs", number, self._numbers(arguments[0]), at))
            given = self._numbers(arguments[1])
        elif name != "replay":
            matched = graph.get_user_input_match_indices()
            given = tuple(one if index in matched else 0 for index, one in enumerate(self._numbers(arguments[0])))
        self._recorder.emit(ev.Graph("replay", number, at, now(), given))

    def _numbers(self, tensors: Iterable[Tensor] = ()) -> tuple[ev.TensorId, ...]:
        return tuple(0 if tensor.is_cpu else self._recorder.identify(tensor) for tensor in tensors)


def _leaves(named: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """In the order in which the bridge walks a call's arguments."""
    for path, value in named:
        if isinstance(value, dict):
            yield from _leaves((f"{path}[{key!r}]", item) for key, item in value.items())
        elif isinstance(value, tuple) and hasattr(value, "_fields"):
            yield from _leaves((f"{path}.{name}", item) for name, item in zip(value._fields, value, strict=True))
        elif isinstance(value, list | tuple):
            yield from _leaves((f"{path}[{index}]", item) for index, item in enumerate(value))
        else:
            yield path, value


def _key_text(value: Any) -> str:
    """What the wrapper's key holds, and also the dtype, which it should."""
    if isinstance(value, Tensor):
        text = tensor_text(value.dtype, value.shape)
        if value.is_cpu:
            return f"{text} on the host"
        if not bridge.is_view(value):
            return text
        strides = "" if value.is_contiguous() else f" with strides {list(value.stride())}"
        return f"a view {text} at offset {value.storage_offset()}{strides}"
    if isinstance(value, float) and value.is_integer():
        return repr(int(value))
    if isinstance(value, int | float | str | torch.dtype | None):
        return repr(value)
    hashed = f" with hash {hash(value):#x}" if type(value).__hash__ is not None else ""
    return f"a {type(value).__name__}{hashed}"


class _SameTensor(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient


def _renamed(value: Any, results: list[Tensor]) -> Any:
    """Every replay returns the same Python objects. New ones on the same memory tell a kept result from the latest."""
    if type(value) is Tensor and not value.is_cpu:
        results.append(_SameTensor.apply(value) if value.requires_grad else value.detach())
        return results[-1]
    if isinstance(value, dict):
        value = copy.copy(value)
        for key, item in list(value.items()):
            value[key] = _renamed(item, results)
    elif type(value) in (list, tuple):
        return type(value)(_renamed(item, results) for item in value)
    elif isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(_renamed(item, results) for item in value)
    return value


def _install() -> None:
    graphs = bridge.graphs_module()
    for name in vars(graphs.HPUGraph).keys() & _METHODS:
        _interception.patch(graphs.HPUGraph, name, functools.partial(_intercepted_method, name))
    _interception.patch(graphs, WRAPPER, _intercepted_call)


def _intercepted_method(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(method)

    @functools.wraps(method)
    def call_through_recorders(graph: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = list(signature.bind(graph, *args, **kwargs).arguments.values())[1:]
        run = functools.partial(method, graph, *args, **kwargs)
        return through([recorder.around_method for recorder in _interception.listeners], run, name, graph, arguments)

    return call_through_recorders


def _intercepted_call(forward: Callable[..., Any]) -> Callable[..., Any]:
    def call_through_recorders(
        cache: Any, stream: Any, function: Any, args: Any, kwargs: Any, *rest: Any, **options: Any
    ) -> Any:
        run = functools.partial(forward, cache, stream, function, args, kwargs, *rest, **options)
        return through([recorder.around_call for recorder in _interception.listeners], run, function, args, kwargs)

    return call_through_recorders


_interception: Interception[GraphRecorder] = Interception(_install)
