"""torch.compile on the device."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame

from hpu_tp.emulator.device import DEVICE

Function = TypeVar("Function", bound=Callable[..., Any])
_SKIP = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)


def hidden_from_dynamo(function: Function) -> Function:
    """For what is C++ in the bridge: Dynamo compiles neither this function nor any that it calls."""
    eval_frame.set_code_exec_strategy(function.__code__, _SKIP)
    return function


def hpu_backend(graph: torch.fx.GraphModule, inputs: Any, **options: Any) -> Callable[..., Any]:
    """Runs the graph as it is, with one launch for the compute between two collectives."""

    def run(*args: Any) -> Any:
        with DEVICE.compiled_region():
            return graph.forward(*args)

    return run
