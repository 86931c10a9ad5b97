"""Steps: the forward passes that `auto` traces while an HPU graph captures them."""

import contextlib
import functools
import threading
from typing import Any, TypeVar

import torch
from torch.compiler import is_compiling

from hpu_tp import bridge
from hpu_tp.analysis.rules import Verdict
from hpu_tp.tracing.live import LiveAnalysis
from hpu_tp.tracing.session import open_sessions

Model = TypeVar("Model", bound=torch.nn.Module)


class _ThreadState(threading.local):
    """Per thread, as torch's dispatch modes are."""

    depth = 0
    capturing = False
    analysis: LiveAnalysis | None = None

    def update_tracing(self) -> None:
        wanted = self.depth > 0 and self.capturing
        if wanted and self.analysis is None:
            self.analysis = LiveAnalysis()
        elif not wanted and self.analysis is not None:
            self.analysis.close()
            self.analysis = None


_state = _ThreadState()
_process_hooks = contextlib.ExitStack()


class _Step:
    def __enter__(self) -> None:
        if _state.depth == 0:
            for session in open_sessions:
                session.begin_step()
        _state.depth += 1
        _state.update_tracing()

    def __exit__(self, *exception: object) -> None:
        _state.depth -= 1
        _state.update_tracing()


def step() -> contextlib.AbstractContextManager[None]:
    """Marks one forward pass. Steps may nest; the outermost counts."""
    return contextlib.nullcontext() if is_compiling() else _Step()


def optimize(model: Model) -> Model:
    """Makes each call of `model.forward` a step, and returns the same module."""
    forward = model.forward

    @functools.wraps(forward)
    def forward_as_step(*args: Any, **kwargs: Any) -> Any:
        with step():
            return forward(*args, **kwargs)

    model.forward = forward_as_step
    return model


@functools.cache
def trace_captures() -> None:
    """From now on, trace the steps that are captured. Their replays inherit the verdicts at no cost."""
    _process_hooks.enter_context(bridge.intercept_graphs(_follow_capture))


def _follow_capture(action: str, graph: object) -> None:
    if action != "replay":
        _state.capturing = action == "capture_begin"
        _state.update_tracing()


def traced_verdict(x: torch.Tensor) -> Verdict | None:
    """The verdict on a break before a blocking collective on `x`, or None if this step is not being traced."""
    return None if _state.analysis is None else _state.analysis.judge(x).verdict
