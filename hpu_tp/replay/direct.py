"""Runs Dynamo's rewritten code without Dynamo.

That code fetches every tensor afresh at each call, so it serves any layer whose guards it would pass, and holds no
weight. It is straight-line code, which lets us trace it into an FX graph, for `fuse` to make it quicker.
"""

import dis
import operator
from collections.abc import Callable, Sequence
from types import CellType, CodeType, FunctionType, SimpleNamespace
from typing import Any

from torch import fx

from hpu_tp.replay import fuse, internals
from hpu_tp.replay.observe import InnerGraph

Direct = Callable[[FunctionType, tuple[Any, ...], dict[str, Any]], Any]
"""Takes the function that was rewritten, its arguments and its keywords."""

# With these instructions, code can do nothing to a value that a `_Traced` would not record or refuse.
_TRACEABLE = (
    *("BINARY_", "BUILD_LIST", "BUILD_TUPLE", "CALL", "COPY", "DELETE_FAST", "DUP_TOP", "EXTENDED_ARG", "LIST_"),
    *("LOAD_", "MAKE_CELL", "NOP", "POP_TOP", "PRECALL", "PUSH_NULL", "RESUME", "RETURN_CONST", "RETURN_VALUE"),
    *("ROT_", "STORE_ATTR", "STORE_FAST", "SWAP"),
)


def as_it_is(code: CodeType) -> Direct:
    def run(function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        rewritten = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
        rewritten.__kwdefaults__ = function.__kwdefaults__
        return rewritten(*args, **kwargs)

    return run


def quickest(code: CodeType, function: FunctionType, arity: int, keywords: Sequence[str], inner: InnerGraph) -> Direct:
    """For calls with so many arguments and these keywords, of `function` or another with its code and globals."""
    try:
        return fuse.finish(*_trace(code, function, arity, keywords), inner)
    except Exception:  # The other ranks are in the middle of a step, and the plain way is as right.
        return as_it_is(code)


def quickest_graph(inner: InnerGraph) -> Callable[[tuple[Any, ...]], Any] | None:
    """The compiled graph alone, with its arguments in one tuple. None if there is no quicker way than its own."""
    graph = fx.Graph()
    arguments = _Traced(graph.placeholder("arguments"))
    graph_call = _argument(arguments(*(arguments[at] for at in range(inner.arity))))
    graph.output(graph_call)
    try:
        return inner.module and fuse.finish(graph, graph_call, inner)
    except Exception:  # As above.
        return None


def _trace(code: CodeType, function: FunctionType, arity: int, keywords: Sequence[str]) -> tuple[fx.Graph, fx.Node]:
    """Runs the code with a `_Traced` for all that it can reach. Also returns the node that calls the compiled graph."""
    graph = fx.Graph()
    original, args, kwargs = (_Traced(graph.placeholder(name)) for name in ("original", "args", "kwargs"))
    namespace = {}
    for instruction in dis.get_instructions(code):
        if not instruction.opname.startswith(_TRACEABLE):
            raise TypeError(f"cannot trace {instruction.opname}")
        if instruction.opname == "LOAD_CONST":
            _argument(instruction.argval)
        elif instruction.opname == "LOAD_GLOBAL":
            namespace[instruction.argval] = _global(instruction.argval, code, function, original)
    defaults = tuple(original.__defaults__[at] for at in range(len(function.__defaults__ or ())))
    cells = tuple(CellType(original.__closure__[at].cell_contents) for at in range(len(code.co_freevars)))
    traced = FunctionType(code, namespace, None, defaults, cells)
    output = traced(*(args[at] for at in range(arity)), **{name: kwargs[name] for name in keywords})
    graph.output(_argument(output))
    (graph_name,) = internals.graph_names(code)
    (graph_call,) = _argument(namespace[graph_name]).users
    return graph, graph_call


def _global(name: str, code: CodeType, function: FunctionType, original: "_Traced") -> Any:
    if name not in function.__globals__:
        return original.__builtins__[name]
    value, traced = function.__globals__[name], original.__globals__[name]
    if value is internals.helpers_module():
        # Some of Dynamo's helpers take longer to get past Dynamo than to work. `fuse` drops the look-ups not used.
        return SimpleNamespace(**{each: getattr(traced, each) for each in code.co_names} | internals.PLAIN_HELPERS)
    return traced


class _Traced:
    """Stands for a value, and adds what is done with it to the graph."""

    __iter__ = None  # Python would otherwise ask for items without end.

    def __init__(self, node: fx.Node) -> None:
        object.__setattr__(self, "node", node)

    def __getattribute__(self, name: str) -> Any:
        return _record("call_function", getattr, self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        _record("call_function", setattr, self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return _record("call_function", operator.getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        _record("call_function", operator.setitem, self, key, value)

    def __call__(self, *args: Any) -> Any:
        return _record("call_method", "__call__", self, *args)


def _record(op: str, target: Any, *args: Any) -> _Traced:
    arguments = _argument(args)
    return _Traced(arguments[0].graph.create_node(op, target, arguments))


def _argument(value: Any) -> Any:
    if type(value) is _Traced:
        return object.__getattribute__(value, "node")
    if type(value) is tuple:
        return tuple(map(_argument, value))
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError(f"cannot trace a {type(value).__name__}")  # FX would make a list anew for each of its uses.
