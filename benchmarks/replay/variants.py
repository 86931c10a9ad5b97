"""The ways to run a step that the benchmark compares. Each takes a runner and a step, and returns the step to time."""

import functools
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from benchmarks.replay import backend
from hpu_tp.integrations.vllm.speedups.replay import DecodeReplay
from hpu_tp.integrations.vllm.speedups.stacked_experts import stack
from hpu_tp.replay import Replayer, direct, internals
from hpu_tp.settings import Settings

Step = Callable[[], Any]


def start_replay(runner: Any) -> Replayer:
    part = DecodeReplay(Settings(mode="auto"), runner.model.model, runner.vllm_config, runner)
    part.after_wrapping()
    return part.replayer


def guarded(runner: Any, step: Step) -> Step:
    return step


def full_warmup(runner: Any, step: Step) -> Step:
    torch.compiler.set_stance(skip_guard_eval_unsafe=True)
    return step


def replay(runner: Any, step: Step) -> Step:
    start_replay(runner)
    return step


def stacked(runner: Any, step: Step) -> Step:
    for module in runner.model.modules():
        if "moe_op" in dict(module.named_children()):
            stack(module)
    return step


def stacked_replay(runner: Any, step: Step) -> Step:
    return replay(runner, stacked(runner, step))


def rewritten(runner: Any, step: Step) -> Step:
    """Replay with Dynamo's rewritten code as it is, the way that vLLM calls it on CUDA."""
    direct.quickest = lambda code, *_: direct.as_it_is(code)
    direct.quickest_graph = lambda inner: None
    return replay(runner, step)


def bound(runner: Any, step: Step) -> Step:
    """Replay with each graph's arguments bound once. It is a lower limit: no step's own tensors are put among them."""

    def bind(code: Any, *_: Any) -> direct.Direct:
        (name,) = internals.graph_names(code)
        calls: dict[int, tuple[Step, Any]] = {}

        def run(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if id(args[0]) not in calls:
                graph = function.__globals__[name]
                with mock.patch.dict(function.__globals__, {name: (spy := mock.Mock(wraps=graph))}):
                    output = direct.as_it_is(code)(function, args, kwargs)
                calls[id(args[0])] = functools.partial(graph, *spy.call_args.args), output
            launch, output = calls[id(args[0])]
            launch()
            return output

        return run

    direct.quickest = bind
    direct.quickest_graph = lambda inner: None
    return replay(runner, step)


def floor(runner: Any, step: Step) -> Step:
    """The step's recipes and collectives, with their arguments, in a flat list."""
    calls = []

    def noting(function: Callable[..., Any]) -> Callable[..., Any]:
        def note_and_call(*args: Any) -> Any:
            calls.append((function, args))
            return function(*args)

        return note_and_call

    recipe = sys.modules[f"{backend.BACKEND}.recipe_compiler"].HabanaGraphModule
    collectives = torch.ops._c10d_functional
    with mock.patch.object(recipe, "__call__", noting(recipe.__call__)):
        for packet in [getattr(collectives, name) for name in collectives]:
            packet.default = noting(packet.default)
        step()
    return lambda: [function(*args) for function, args in calls]
