"""Sees what one guarded call does, through Python's profiling hook.

Dynamo replaces a layer's `forward` with code that fetches some tensors, calls a compiled graph, and stores or returns
the results. Nothing tells a program which graph that is, but a profiler is shown the code as it starts.
"""

import functools
import sys
import threading
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from hpu_tp.replay.flatten import call_and_inspect
from hpu_tp.replay.watch import GRAPH_PREFIX, is_library

# Guards and the rewritten code call these.
_FETCHES = ("__getattr__", "__getattribute__", "__len__", "__torch_function__")
_one_at_a_time = threading.Lock()


class Rewritten(NamedTuple):
    """The code that Dynamo runs in place of a `forward`. It calls `namespace[name]`, which is the graph."""

    code: types.CodeType
    namespace: dict[str, Any]
    name: str


@dataclass(slots=True)
class Observation:
    """With neither a graph nor an obstacle, Dynamo was compiling, or chose none of the expected graphs."""

    output: Any = None
    obstacle: str | None = None
    rewritten: Rewritten | None = None
    graph: Any = None
    arguments: Sequence[Any] = ()
    results: Sequence[Any] = ()


def can_observe() -> bool:
    return sys.getprofile() is None and not _one_at_a_time.locked()


def observe(call: Callable[[], Any], inert: Callable[[Any], bool], expected: Iterable[Rewritten] = ()) -> Observation:
    """With `expected` code it looks for nothing else, which needs no profiling and costs next to nothing."""
    observer = _Observer(inert)
    with _one_at_a_time:
        try:
            for rewritten in expected:
                observer.intercept(rewritten)
            if not observer.replaced:
                observer.profile(functools.partial(_hidden(_Observer.on_event), observer))
            observer.seen.output = call()
        finally:
            observer.restore()
    return observer.seen


@functools.cache
def _hidden(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo would compile the observer too. Not a decorator, since it imports Dynamo."""
    return torch.compiler.disable(function)


class _Observer:
    def __init__(self, inert: Callable[[Any], bool]) -> None:
        self.seen = Observation()
        self.replaced: list[tuple[Rewritten, Any]] = []
        self._inert = inert
        self._thread: int | None = threading.get_ident()
        self._hook: Any = None
        self._skipping: types.FrameType | None = None

    def profile(self, hook: Any) -> None:
        self._hook = hook
        sys.setprofile(hook)

    def intercept(self, rewritten: Rewritten) -> None:
        if (graph := rewritten.namespace.get(rewritten.name)) is not None:
            self.replaced.append((rewritten, graph))
            rewritten.namespace[rewritten.name] = functools.partial(_hidden(_Observer.stand_in), self, rewritten, graph)

    def restore(self) -> None:
        self.profile(None)
        self._skipping = None  # No cycle may keep this call's tensors alive.
        for rewritten, graph in self.replaced:
            if rewritten.name in rewritten.namespace:
                rewritten.namespace[rewritten.name] = graph

    def on_event(self, frame: types.FrameType, event: str, _: Any) -> None:
        if self._skipping is not None:
            if event == "return" and frame is self._skipping:
                self._skipping = None
        elif event == "call":
            self._on_call(frame, frame.f_code, frame.f_globals.get("__name__") or "")

    def _on_call(self, frame: types.FrameType, code: types.CodeType, module: str) -> None:
        graphs = [name for name in code.co_names if name.startswith(GRAPH_PREFIX)]
        if any(name.startswith("__resume_at") for name in code.co_names) or (graphs and self.replaced):
            self._stop("it has a graph break")
        elif graphs:
            self.intercept(Rewritten(code, frame.f_globals, graphs[0]))
        elif module.endswith(".convert_frame") and is_library(module):
            self._stop(None)
        elif code.co_name in _FETCHES or self._inert(code):
            self._skipping = frame
        elif not _is_plumbing(module, code):
            self._stop(f"it runs {module}.{code.co_name} outside a compiled graph")

    def _stop(self, obstacle: str | None) -> None:
        self.profile(None)
        self._thread = self.seen.graph = None
        self.seen.obstacle = obstacle

    def stand_in(self, rewritten: Rewritten, graph: Any, *arguments: Any) -> Any:
        if threading.get_ident() != self._thread:
            return graph(*arguments)
        sys.setprofile(None)
        seen = self.seen
        seen.rewritten, seen.graph, seen.arguments = rewritten, graph, arguments
        seen.results = call_and_inspect(graph, arguments)
        sys.setprofile(self._hook)
        return seen.results


def _is_plumbing(module: str, code: types.CodeType) -> bool:
    if not module:
        return code.co_name in ("guard", "<lambda>")
    computes = (
        module.startswith(("torch.nn.", "torch.ao.", "torch.distributed.")) and module != "torch.nn.modules.module"
    )
    return is_library(module) and not computes
