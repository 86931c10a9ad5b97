"""Records everything that the analyzer needs to explain a program: ops, collectives, marks, graphs and steps."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from hpu_tp import bridge
from hpu_tp.analysis import events as ev
from hpu_tp.hooks import Interception
from hpu_tp.tracing import notes
from hpu_tp.tracing.compiled import CompileRecorder
from hpu_tp.tracing.forms import Forms
from hpu_tp.tracing.hpu_graphs import GraphRecorder
from hpu_tp.tracing.locations import Locations
from hpu_tp.tracing.recorder import Recorder, now
from hpu_tp.tracing.runner_steps import intercept_runner_steps


class Tracer:
    def __init__(self, sink: Callable[[ev.Event], None], sees_all: bool = False) -> None:
        self._locations = Locations(sink)
        forms = Forms(sink)
        self._recorder = Recorder(sink, self._locations.here, forms.of_op, sees_all)
        self._graphs = GraphRecorder(self._recorder, self._locations, forms, self.begin_step)
        self._visible_to_dynamo = contextlib.ExitStack()
        self._visible_to_dynamo.callback(self._locations.close)
        self._visible_to_dynamo.callback(self._recorder.ignore_ops)
        self._visible_to_dynamo.enter_context(bridge.intercept_marks(self._record_mark))
        self._visible_to_dynamo.enter_context(self._graphs.listening())
        self._visible_to_dynamo.enter_context(_prints.listening(self._record_print))
        self._hooks = contextlib.ExitStack()
        self._hooks.callback(self._recorder.close)
        self._hooks.callback(self._visible_to_dynamo.close)
        self._hooks.enter_context(intercept_runner_steps(functools.partial(self.begin_step, ev.RUNNER_STEP)))
        self._compiled = None
        if bridge.state() is bridge.State.EAGER:
            self._compiled = CompileRecorder(self._recorder, self._locations, self._visible_to_dynamo.close)
            self._hooks.callback(self._compiled.close)
        notes.listeners.append(self)

    def close(self) -> None:
        notes.listeners.remove(self)
        self._recorder.report_deaths()
        self._hooks.close()

    def begin_step(self, label: str = ev.EXPLICIT_STEP, kind: str = "") -> None:
        # A step inside a graph is not repeated on replay, and one inside a module has already been announced.
        if not self._graphs.capture and not self._locations.inside_module() and self._recorder.is_listening():
            if self._compiled is not None:
                self._compiled.read_logs()
            self._recorder.emit(ev.Step(label, kind))

    def replay_verdict(self, layer: str, replayed: bool, reason: str) -> None:
        if self._recorder.is_listening():
            self._recorder.emit(ev.ReplayVerdict(layer, replayed, reason))

    def replayed_regions(self, count: int) -> None:
        if self._recorder.is_listening():
            self._recorder.emit(ev.ReplayedRegions(count))

    def _record_mark(self, cause: Any) -> None:
        if self._recorder.is_listening():
            at = self._locations.here()
            self._recorder.emit(ev.Mark(at, now()) if cause == "mark_step" else ev.Sync(cause, None, at, now()))

    def _record_print(self, tensor: torch.Tensor) -> None:
        if self._recorder.is_listening() and tensor.device.type == "hpu":
            self._recorder.emit(ev.Sync("item", self._recorder.identify(tensor), self._locations.here(), now()))


# torch turns dispatch modes off while it formats a tensor, so the recorder would miss that read.
_prints: Interception[Callable[[torch.Tensor], None]] = Interception(
    lambda: _prints.announce(torch._tensor_str, "_str", lambda listener, tensor, **_: listener(tensor))
)
