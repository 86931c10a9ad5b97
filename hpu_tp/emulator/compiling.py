"""torch.compile on the device."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame

from hpu_tp.emulator.device import DEVICE
from hpu_tp.emulator.tensors import lazy_of

Function = TypeVar("Function", bound=Callable[..., Any])
_SKIP = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)


def hidden_from_dynamo(function: Function) -> Function:
    """For what is C++ in the bridge: Dynamo compiles neither this function nor any that it calls."""
    eval_frame.set_code_exec_strategy(function.__code__, _SKIP)
    return function


def hpu_backend(graph: torch.fx.GraphModule, inputs: Any, **options: Any) -> Callable[..., Any]:
    """Runs the graph as it is, with one launch for the compute between two collectives."""
    _name_overloads(graph)

    def run(*args: Any) -> Any:
        on_device = [lazy_of(arg) for arg in args if isinstance(arg, torch.Tensor) and arg.device.type == "hpu"]
        with DEVICE.compiled_region(on_device):
            return graph.forward(*args)

    return run


def _name_overloads(graph: torch.fx.GraphModule) -> None:
    """Intel's backend chooses the experts' overload when it compiles, so no call waits for that."""
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.hpu.mixture_of_experts):
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda arg: arg.meta["example_value"])
        node.target = getattr(node.target, torch._C._jit_resolve_packet("hpu::mixture_of_experts", *args, **kwargs))
    graph.recompile()
