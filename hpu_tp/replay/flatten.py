"""Turns a compiled graph that is only a list of calls, as Intel's are, into a function that makes just those calls.

That spares torch's wrappers, and the boxing and unboxing of up to a thousand weights, which are half of a direct call.
"""

import dis
import itertools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from hpu_tp.replay.snapshots import identical

Slots = tuple[tuple[int, int], ...]
Launch = Callable[[Sequence[Any], Slots], Sequence[Any]]
"""Takes a call's live values, and its recording's numbers."""

_MODE_WRAPPERS = "torch._dynamo.output_graph"
_VIEW = torch.ops.aten.view.default
_flat_graphs: "weakref.WeakKeyDictionary[Any, _FlatGraph | None]" = weakref.WeakKeyDictionary()


def call_and_inspect(graph: Any, arguments: Sequence[Any]) -> Any:
    """Calls the graph. The first time, it notes whether that did anything but run one FX graph."""
    if graph in _flat_graphs:
        return graph(*arguments)
    inspector = _Inspector(arguments)
    sys.setprofile(inspector.on_event)
    try:
        results = graph(*arguments)
    finally:
        sys.setprofile(None)
    # Where torch's wrappers write to an input or remake a view, the results are not the FX graph's own.
    own = isinstance(inspector.results, list | tuple) and identical(results, inspector.results)
    module = inspector.module if own and not torch.is_grad_enabled() else None
    _flat_graphs[graph] = _FlatGraph(module) if module and _can_flatten(module, len(arguments)) else None
    return results


def bind(graph: Any, constants: list[Any], slots: Slots, numbers: Slots) -> Launch:
    """A way to launch the graph under the present modes. `constants` has None where the other two put a value."""
    flat = _flat_graphs.get(graph)
    # The wrappers would switch autocast off, and count writes for autograd.
    if flat and torch.is_inference_mode_enabled() and not any(map(torch.is_autocast_enabled, autocast_devices())):
        return _under_the_mode_of(graph, flat.binder(slots, tuple(at for at, _ in numbers))(constants))

    def launch(values: Sequence[Any], numbers: Slots) -> Sequence[Any]:
        arguments = constants.copy()
        for at, position in slots:
            arguments[at] = values[position]
        for at, number in numbers:
            arguments[at] = number
        return graph(*arguments)

    return launch


def autocast_devices() -> tuple[str, ...]:
    return ("cpu", "cuda", "hpu") if hasattr(torch, "hpu") else ("cpu", "cuda")


def _under_the_mode_of(graph: Any, launch: Launch) -> Launch:
    """Newer torch has a wrapper that keeps tensor subclasses from seeing each operator twice. It must stay."""
    while isinstance(graph, types.FunctionType):
        if graph.__globals__["__name__"] == _MODE_WRAPPERS:
            return types.FunctionType(graph.__code__, graph.__globals__, closure=(types.CellType(launch),))
        graph = getattr(graph, "__wrapped__", None)
    return launch


class _Inspector:
    """Follows a call down to an FX graph. Any code on the way must be torch's, or only pass the call on."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.module: fx.GraphModule | None = None
        self.results: Any = None
        self._arguments = arguments
        self._inside: int | None = None

    def on_event(self, frame: types.FrameType, event: str, value: Any) -> None:
        if self._inside is not None:
            if event == "return" and id(frame) == self._inside:
                self._inside, self.results = None, list(value) if isinstance(value, list | tuple) else None
        elif event in ("call", "return") and not self._follows(frame, event):
            sys.setprofile(None)
            self.module = None

    def _follows(self, frame: types.FrameType, event: str) -> bool:
        code = frame.f_code
        if code.co_filename.startswith("<eval_with_key>"):
            module, *given = (frame.f_locals[name] for name in code.co_varnames[: code.co_argcount])
            boxed = len(given) == 1 and type(given[0]) is list
            first, self.module, self._inside = self.module is None, module, id(frame)
            return first and identical(given[0] if boxed else given, self._arguments)
        if frame.f_globals.get("__name__") == _MODE_WRAPPERS:
            return len(code.co_freevars) == 1
        if frame.f_globals.get("__name__", "torch").partition(".")[0] in ("torch", "contextlib"):
            return True
        return (self.module is None) == (event == "call") and _passes_on(code)


def _passes_on(code: types.CodeType) -> bool:
    operations = [each.opname for each in dis.get_instructions(code) if "INTRINSIC" not in each.opname]
    has_effects = any(word in operation for operation in operations for word in ("STORE", "DELETE", "JUMP"))
    return not has_effects and sum(operation.startswith("CALL") for operation in operations) == 1


def _can_flatten(module: fx.GraphModule, arguments: int) -> bool:
    if module.graph.python_code("self").src != module.code:
        return False
    inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
    if not (inputs and _is_box(inputs[0])):
        return len(inputs) == arguments
    return all(user.target is operator.getitem or _only_clears(user) for user in inputs[0].users)


def _is_box(node: Any) -> bool:
    return isinstance(node, fx.Node) and node.op == "placeholder" and node.type in (list, "list")


def _only_clears(node: fx.Node) -> bool:
    """Intel's graphs take their inputs out of a list, and then empty it."""
    code = getattr(node.target, "__code__", None)
    return not node.users and code is not None and code.co_names == ("clear",) and _passes_on(code)


class _FlatGraph:
    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        self._binders: dict[Any, Callable[[list[Any]], Launch]] = {}

    def binder(self, slots: Slots, numbers: tuple[int, ...]) -> Callable[[list[Any]], Launch]:
        """It takes a layer's constants. All layers and buckets with the same layout share its code."""
        if (slots, numbers) not in self._binders:
            live = {at: f"values[{position}]" for at, position in slots}
            live |= {at: f"numbers[{index}][1]" for index, at in enumerate(numbers)}
            self._binders[slots, numbers] = _Writer(self._module, live).write()
        return self._binders[slots, numbers]


class _Writer:
    """Writes the source. It holds only names that are made here, and those of the graph's methods and keywords."""

    def __init__(self, module: fx.GraphModule, live: dict[int, str]) -> None:
        self._module, self._live = module, live
        self._inputs: dict[fx.Node, int] = {}
        self._aliases: dict[fx.Node, fx.Node] = {}
        self._namespace: dict[str, Any] = {"__name__": __name__}
        self._held: list[str] = []
        self._used: list[str] = []

    def write(self) -> Callable[[list[Any]], Launch]:
        lines: list[str] = []
        last_uses: dict[str, int] = {}
        for node in self._module.graph.nodes:
            if (line := self._line(node)) is not None:
                last_uses |= dict.fromkeys(self._used, len(lines))
                self._used.clear()
                lines.append(line)
        for name, line_number in last_uses.items():
            lines[line_number] += f"; del {name}"
        body = [*self._held, "def launch(values, numbers):", *(f"    {line}" for line in lines), "return launch"]
        exec(compile("\n    ".join(["def bind(constants):", *body]), "<replayed graph>", "exec"), self._namespace)
        return self._namespace["bind"]

    def _line(self, node: fx.Node) -> str | None:
        base = node.args[0] if node.args else None
        if node.op == "placeholder":
            self._inputs[node] = len(self._inputs)
        elif _is_box(base):
            if node.target is operator.getitem:
                self._inputs[node] = node.args[1]  # type: ignore[assignment]
        elif node.target is _VIEW and [user.target for user in node.users] == [_VIEW]:
            self._aliases[node] = base  # type: ignore[assignment]  # A view of a view is a view of its base.
        elif node.op == "output":
            return f"return {self._text(base)}"
        else:
            return (f"x_{node.name} = " if node.users else "") + self._expression(node)
        return None

    def _expression(self, node: fx.Node) -> str:
        target: Any = node.target
        if node.op == "get_attr":
            return self._name(operator.attrgetter(target)(self._module))
        if node.op == "call_method" or target is _VIEW:  # The method takes a third of the operator's time.
            callee, args = f"{self._text(node.args[0])}.{'view' if target is _VIEW else target}", node.args[1:]
        else:
            callee = self._name(self._module.get_submodule(target).__call__ if node.op == "call_module" else target)
            args = node.args
        return f"{callee}({self._items(args)}{''.join(f'{key}={self._text(x)}, ' for key, x in node.kwargs.items())})"

    def _items(self, values: Sequence[Any]) -> str:
        texts = []
        for constant, run in itertools.groupby(values, self._is_constant):
            if constant:
                texts.append("*" + self._hold("".join(f"constants[{self._inputs[node]}], " for node in run)))
            else:
                texts += map(self._text, run)
        return "".join(f"{text}, " for text in texts)

    def _text(self, value: Any) -> str:
        if self._is_constant(value):
            return self._hold(f"constants[{self._inputs[value]}]")
        if isinstance(value, fx.Node):
            if value in self._aliases:
                return self._text(self._aliases[value])
            if value in self._inputs:
                return self._live[self._inputs[value]]
            self._used.append(f"x_{value.name}")
            return self._used[-1]
        if isinstance(value, list):
            return f"[{self._items(value)}]"
        if isinstance(value, tuple):
            return f"{self._name(type(value)) if hasattr(value, '_fields') else ''}({self._items(value)})"
        if isinstance(value, slice):
            return f"slice({self._items((value.start, value.stop, value.step))})"
        if isinstance(value, dict):
            return "{" + "".join(f"{self._name(key)}: {self._text(x)}, " for key, x in value.items()) + "}"
        return self._name(value)

    def _is_constant(self, value: Any) -> bool:
        return isinstance(value, fx.Node) and value in self._inputs and self._inputs[value] not in self._live

    def _hold(self, expression: str) -> str:
        name = f"held_{len(self._held)}"
        self._held.append(f"{name} = {expression}")
        return name

    def _name(self, value: Any) -> str:
        name = f"given_{len(self._namespace)}"
        self._namespace[name] = value
        return name
