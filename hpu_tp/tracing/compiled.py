"""Records a compiled program through Dynamo's own hooks and logs, in ways that change nothing of what it compiles."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable
from typing import Any

import torch

from hpu_tp.analysis import events as ev
from hpu_tp.hooks import Interception, through, when_imported
from hpu_tp.tracing import functional, uploads
from hpu_tp.tracing.locations import Locations
from hpu_tp.tracing.recorder import Recorder

_COMPILE_ID = re.compile(r"^[\d/_!-]+: ")
_LONGEST_DETAIL = 200


class CompileRecorder:
    """It is idle until the program asks for a compilation. Then it calls `make_way`, which must remove every hook
    that Dynamo would trace, or that would keep it from compiling."""

    def __init__(self, recorder: Recorder, locations: Locations, make_way: Callable[[], None]) -> None:
        self._recorder = recorder
        self._locations = locations
        self._make_way = make_way
        self._started = False
        self._last_compilation: object = None
        self._breaks_read = 0
        self._region_at = 0
        self._next_hook: Callable[[bool], bool] | None = None
        self._hooks = contextlib.ExitStack()
        self._hooks.enter_context(_interception.listening(self))
        dynamo = sys.modules.get("torch._dynamo")
        if dynamo is not None and any(map(callable, dynamo.eval_frame.cached_backends.values())):
            self.start()
            if dynamo.utils.counters.get("stats", {}).get("unique_graphs"):
                recorder.emit(ev.Gap("graphs that were compiled before the recording", 0, 0))

    def start(self) -> None:
        if self._started or not self._recorder.is_listening():
            return
        self._started = True
        self._make_way()
        dynamo = torch._dynamo
        dynamo.trace_rules.add(__package__)
        self._last_compilation = next(reversed(dynamo.utils.get_compilation_metrics()), None)
        self._breaks_read = len(dynamo.utils.graph_break_reasons)
        if set_hook := getattr(torch._C._dynamo.eval_frame, "set_guard_complete_hook", None):  # From torch 2.8 on.
            self._next_hook = set_hook(self._after_guards)
            self._hooks.callback(set_hook, self._next_hook)
        self._hooks.enter_context(functional.intercept_calls(self._record_functional))
        if uploads.CAN_WATCH:
            self._hooks.enter_context(uploads.UploadWatcher(self._record_upload))
        self._hooks.callback(self.read_logs)

    def close(self) -> None:
        self._hooks.close()

    def read_logs(self) -> None:
        if not self._started:
            return
        utils = torch._dynamo.utils
        compilations = utils.get_compilation_metrics()
        unread = len(compilations)
        while unread and compilations[unread - 1] is not self._last_compilation:
            unread -= 1
        for entry in compilations[unread:]:
            self._last_compilation = entry
            if entry.co_filename:  # Otherwise it is a backward pass.
                at = self._locations.number(entry.co_filename, entry.co_firstlineno or 0, "", False)
                guard = _summary(entry.recompile_reason or "")
                self._recorder.emit(ev.Compilation("recompilation" if guard else "first", guard, at))
        breaks = utils.graph_break_reasons[self._breaks_read :]
        self._breaks_read = len(utils.graph_break_reasons)
        for found in breaks:
            for place in found.user_stack[-1:]:
                at = self._locations.number(place.filename, place.lineno or 0, "", False)
                self._recorder.emit(ev.Compilation("graph break", _summary(found.reason), at))

    def around_region(self, file: str, line: int, ends_in_break: bool, run: Callable[[], Any]) -> Any:
        if not self._recorder.is_listening():
            return run()
        self.read_logs()
        self._region_at = self._locations.number(file, line, self._locations.module_on_stack(), False)
        self._recorder.emit(ev.Region(self._region_at, ends_in_break))
        try:
            return run()
        finally:
            self._region_at = 0

    def _after_guards(self, cache_hit: bool) -> bool:
        if self._recorder.is_listening():
            self.read_logs()
            self._locations.module_on_stack()
            self._recorder.emit(ev.GuardCheck())
        return cache_hit if self._next_hook is None else self._next_hook(cache_hit)

    def _record_upload(self, blocking: bool) -> None:
        if self._recorder.is_listening():
            self._recorder.emit(ev.Upload(0, blocking, self._region_at or self._locations.here()))

    def _record_functional(self, call: Any, issue: Callable[[], Any]) -> Any:
        return self._recorder.record_collective(call, issue, self._region_at)


def _summary(text: str) -> str:
    return _COMPILE_ID.sub("", text.strip().partition("\n")[0]).partition("  #")[0].rstrip()[:_LONGEST_DETAIL]


def _patch_dynamo() -> None:
    _interception.announce(torch._dynamo.eval_frame.OptimizeContext, "__init__", lambda one, *_, **__: one.start())
    _interception.patch(torch._dynamo.output_graph.OutputGraph, "call_user_compiler", _with_counted_regions)


def _with_counted_regions(compile_graph: Callable[..., Any]) -> Callable[..., Any]:
    def compile_counted(output: Any, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        compiled, code = compile_graph(output, *args, **kwargs), output.root_tx.f_code
        facts = code.co_filename, code.co_firstlineno, output.compile_subgraph_reason.graph_break

        def call_through_recorders(*arguments: Any) -> Any:
            run = functools.partial(compiled, *arguments)
            return through([recorder.around_region for recorder in _interception.listeners], run, *facts)

        return call_through_recorders

    return compile_counted


_interception: Interception[CompileRecorder] = Interception(lambda: when_imported("torch._dynamo", _patch_dynamo))
