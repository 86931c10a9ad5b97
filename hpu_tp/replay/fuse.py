"""Makes traced code quick. With 256 experts a layer has a thousand weights, and each handling of them counts.

The backend's FX graph takes the place of the call that would box them, pass them through five wrappers and unbox them.
Weights that stand side by side in a tuple then go to their recipe as one slice.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from hpu_tp.replay import internals
from hpu_tp.replay.observe import InnerGraph

_VIEW = torch.ops.aten.view.default
_SHORTEST_SLICE = 8


def finish(graph: fx.Graph, graph_call: fx.Node, inner: InnerGraph) -> Callable[..., Any]:
    """The function for a traced graph, whose node `graph_call` calls the compiled graph."""
    if inner.module is not None:
        _inline(graph_call, inner.module)
    root = nn.Module()  # Its plain attributes are found sooner than submodules, or than operators by their full names.
    for node in reversed(graph.nodes):
        if node.target in (getattr, operator.getitem, _VIEW) and not node.users:
            graph.erase_node(node)
        elif node.target is _VIEW:
            _simplify_view(node)
        elif kernel := internals.kernel_of(node.target):
            vars(root)[node.name] = kernel
            node.op, node.target = "call_module", node.name
        elif node.op in ("call_module", "get_attr"):
            value = operator.attrgetter(node.target)(inner.module)
            vars(root)[node.name] = value.__call__ if node.op == "call_module" else value
            node.target = node.name
            _pass_slices(node, root)
    module = fx.GraphModule(root, graph)
    if inner.module is None or inner.subclasses_see_operators:
        return module.forward
    return functools.partial(internals.call_hidden_from_subclasses, module.forward)


def _inline(graph_call: fx.Node, module: fx.GraphModule) -> None:
    if module.graph.python_code("self").src != module.code:
        raise ValueError("the graph was edited after its code was made")
    graph, arguments = graph_call.graph, graph_call.args[1:]
    inputs = module.graph.find_nodes(op="placeholder")
    # Intel's graphs have one input, a list. They take their tensors out of it, and then empty it.
    box = inputs[0] if inputs and inputs[0].type in (list, "list") else None
    copies: dict[fx.Node, Any] = {} if box else dict(zip(inputs, arguments, strict=True))
    *body, output = (node for node in module.graph.nodes if node.op != "placeholder")
    with graph.inserting_before(graph_call):
        for node in body:
            if box not in node.all_input_nodes:
                copies[node] = graph.node_copy(node, copies.__getitem__)
            elif node.target is operator.getitem:
                copies[node] = arguments[node.args[1]]
            elif node.users or not _empties_a_list(node.target):
                raise ValueError("the graph does more with its list of inputs")
        results = fx.map_arg(output.args[0], copies.__getitem__)
        graph_call.replace_all_uses_with(graph.call_function(tuple, (tuple(results),)))
    graph.erase_node(graph_call)


def _empties_a_list(function: Callable[[list[Any]], Any]) -> bool:
    sample = [None]
    function(sample)
    return not sample


def _simplify_view(node: Any) -> None:
    """A view of a view is a view of its base. The quickest way to one is the method, given the sizes one by one."""
    while node.args[0].target is _VIEW:
        node.update_arg(0, node.args[0].args[0])
    node.op = "call_method"
    node.target = "view"
    if type(sizes := node.args[1]) is not fx.Node and sizes:
        node.args = node.args[0], *sizes


def _pass_slices(node: Any, root: nn.Module) -> None:
    parts: list[Any] = [()]
    for _, group in itertools.groupby(enumerate(node.args), _run_of):
        run = tuple(argument for _, argument in group)
        if len(run) < _SHORTEST_SLICE:
            parts[-1] += run
        else:
            container, start = run[0].args
            with node.graph.inserting_before(run[0]):
                parts += node.graph.call_function(_items, (container, start, start + len(run))), ()
    if len(parts) > 1 and not node.kwargs:
        node.args = tuple(parts)
        vars(root)[node.name] = functools.partial(_call_with_parts, vars(root)[node.name])


def _run_of(numbered: tuple[int, Any]) -> Any:
    """Equal for neighbouring arguments that are neighbouring items of one container."""
    position, argument = numbered
    if isinstance(argument, fx.Node) and argument.target is operator.getitem:
        container, index = argument.args
        if type(index) is int and index >= 0:
            return container, index - position
    return position


def _items(container: Any, start: int, stop: int) -> Sequence[Any]:
    if type(container) in (tuple, list) and stop <= len(container):
        return container[start:stop]
    return [container[index] for index in range(start, stop)]


def _call_with_parts(recipe: Callable[..., Any], *parts: Sequence[Any]) -> Any:
    return recipe(*functools.reduce(operator.iadd, parts, []))
