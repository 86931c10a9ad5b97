"""Sees whether a guarded call runs the code that is expected of it, and what else it does.

Dynamo replaces a layer's `forward` with code that fetches some tensors, calls a compiled graph, and stores or returns
the results. It finds the graph among its globals, so a stand-in there shows that the guards of this code have passed.
"""

import dis
import functools
import operator
import sys
import threading
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch import fx

from hpu_tp.replay import internals

_one_at_a_time = threading.Lock()  # All threads share those globals.


@functools.cache
def _hidden(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo would compile the observer too. Not a decorator, since it imports Dynamo."""
    return torch.compiler.disable(function)


class Observer:
    """Of one call. If it `examines`, it follows the call with Python's profiling hook, which is slow."""

    def __init__(self, examines: bool = False, quick_graph: Callable[..., Any] | None = None) -> None:
        self.ran: bool | None = None
        """Whether the expected graph ran. None if it could not look."""
        self.has_break = False
        """Whether Dynamo had more to run after the graph, in the layer or in a hook."""
        self.inner = InnerGraph()
        self._examines = examines
        self._quick_graph = quick_graph
        self._thread = threading.get_ident()

    def call(self, guarded: Callable[[], Any], namespace: dict[str, Any], graph_name: str) -> Any:
        hook_is_taken = self._examines and sys.getprofile() is not None
        if hook_is_taken or not _one_at_a_time.acquire(blocking=False):  # Ranks that are threads must not wait.
            return guarded()
        self.ran = False
        graph = namespace.get(graph_name)
        try:
            if graph is not None:
                namespace[graph_name] = functools.partial(_hidden(Observer._stand_in), self, graph)
            return guarded()
        finally:
            if self._examines:
                sys.setprofile(None)
            if graph_name in namespace:
                namespace[graph_name] = graph
            _one_at_a_time.release()

    def _stand_in(self, graph: Callable[..., Any], *arguments: Any) -> Any:
        if threading.get_ident() != self._thread:
            return graph(*arguments)
        self.ran = True
        if not self._examines:
            return self._quick_graph(arguments) if self._quick_graph else graph(*arguments)
        results = self.inner.search(graph, arguments)
        sys.setprofile(functools.partial(_hidden(Observer._after_graph), self))
        return results

    def _after_graph(self, frame: FrameType, event: str, value: Any) -> None:
        if event == "call" and internals.follows_a_break(frame.f_code):
            self.has_break = True
            sys.setprofile(None)


class InnerGraph:
    """`module` is the FX graph within a compiled graph, if the wrappers around it only pass things on."""

    def __init__(self) -> None:
        self.module: fx.GraphModule | None = None
        self.subclasses_see_operators = True
        self.arity = 0
        self._arguments: Sequence[Any] = ()
        self._results: Sequence[Any] = ()
        self._frame: FrameType | None = None

    def search(self, graph: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        """Calls the graph, and returns its results."""
        self._arguments = arguments
        self.arity = len(arguments)
        # Otherwise torch's wrappers are needed, to switch autocast off and to count writes for autograd.
        if torch.is_inference_mode_enabled() and not internals.is_autocast_on():
            sys.setprofile(self._on_event)
        results = graph(*arguments)
        sys.setprofile(None)
        # Where the wrappers write to an input or remake a view, the results are not the FX graph's own.
        if self.module and not identical(results, self._results):
            self.module = None
        self._arguments = self._results = ()
        self._frame = None
        return results

    def _on_event(self, frame: FrameType, event: str, value: Any) -> None:
        if event == "return" and frame is self._frame:
            self._frame = None
            self._results = list(value) if isinstance(value, list | tuple) else [value]
        elif event == "call" and self._frame is None and not self._accepts(frame):
            sys.setprofile(None)
            self.module = None

    def _accepts(self, frame: FrameType) -> bool:
        code = frame.f_code
        given = [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount]]
        if code.co_name == "forward" and given and isinstance(given[0], fx.GraphModule):
            is_first = self.module is None
            self.module, *inputs = given
            self._frame = frame
            self.subclasses_see_operators = internals.subclasses_see_operators()
            is_boxed = len(inputs) == 1 and type(inputs[0]) is list
            return is_first and identical(inputs[0] if is_boxed else inputs, self._arguments)  # type: ignore[arg-type]
        if frame.f_globals.get("__name__", "torch").partition(".")[0] in ("torch", "contextlib", "importlib"):
            return True
        return self.module is None and _only_passes_on(code)


def identical(one: Sequence[Any], other: Sequence[Any]) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one, other))


def _only_passes_on(code: CodeType) -> bool:
    """Whether it makes one call, and stores and decides nothing."""
    operations = [each.opname for each in dis.get_instructions(code) if "INTRINSIC" not in each.opname]
    if any(word in operation for operation in operations for word in ("STORE", "DELETE", "JUMP")):
        return False
    return sum(operation.startswith("CALL") for operation in operations) == 1
