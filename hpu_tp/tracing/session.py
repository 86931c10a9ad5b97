"""Records everything that the analyzer needs to explain a program: ops, collectives, marks, graphs and steps."""

import contextlib
from collections.abc import Callable
from typing import Any

from hpu_tp import bridge
from hpu_tp.analysis import events as ev
from hpu_tp.tracing.identities import Identities
from hpu_tp.tracing.locations import Locations
from hpu_tp.tracing.recorder import Recorder, now

open_sessions: list["Session"] = []


class Session:
    def __init__(self, sink: Callable[[ev.Event], None]) -> None:
        self._locations = Locations(sink)
        self._recorder = Recorder(sink, self._locations.here)
        self._graphs = Identities()
        self._capturing = False
        self._hooks = contextlib.ExitStack()
        self._hooks.callback(self._locations.close)
        self._hooks.callback(self._recorder.close)
        self._hooks.enter_context(bridge.intercept_marks(self._record_mark))
        self._hooks.enter_context(bridge.intercept_graphs(self._record_graph))
        open_sessions.append(self)

    def close(self) -> None:
        open_sessions.remove(self)
        self._recorder.report_deaths()
        self._hooks.close()

    def begin_step(self, label: str = ev.EXPLICIT_STEP) -> None:
        # A step inside a graph is not repeated on replay, and one inside a module has already been announced.
        if not self._capturing and not self._locations.inside_module() and self._recorder.is_listening():
            self._recorder.emit(ev.Step(label))

    def _record_mark(self, cause: Any) -> None:
        if self._recorder.is_listening():
            at = self._locations.here()
            self._recorder.emit(ev.Mark(at, now()) if cause == "mark_step" else ev.Sync(cause, None, at, now()))

    def _record_graph(self, action: Any, graph: object) -> None:
        if self._recorder.is_listening():
            number = self._graphs.find(graph) or self._graphs.add(graph)
            if action == "replay":
                self.begin_step(f"graph {number}")
            self._capturing = action == "capture_begin"
            self._recorder.emit(ev.Graph(action, number, self._locations.here(), now()))
