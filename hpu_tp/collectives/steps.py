"""Steps: the forward passes that `auto` traces while an HPU graph captures them."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.compiler import is_compiling

from hpu_tp import bridge
from hpu_tp.collectives import sites
from hpu_tp.settings import Settings
from hpu_tp.tracing import notes

if TYPE_CHECKING:
    from hpu_tp.tracing.live import LiveAnalysis

Model = TypeVar("Model", bound=torch.nn.Module)


class _ThreadState(threading.local):
    """Per thread, as torch's dispatch modes are."""

    depth = 0
    capturing = False
    analysis: "LiveAnalysis | None" = None

    def update_tracing(self) -> None:
        wanted = self.depth > 0 and self.capturing
        if wanted and self.analysis is None:
            from hpu_tp.tracing.live import LiveAnalysis  # Only `auto` loads the tracer.

            self.analysis = LiveAnalysis()
        elif not wanted and self.analysis is not None:
            self.analysis.close()
            self.analysis = None


_state = _ThreadState()


class _StepBlock:
    def __enter__(self) -> None:
        if _state.depth == 0:
            sites.enter_step(sys._getframe(1))
            notes.begin_step()
            if bridge.capture.graph() is None:
                _state.capturing = False  # The bridge never ends a capture that raised.
        _state.depth += 1
        _state.update_tracing()

    def __exit__(self, *exception: object) -> None:
        _state.depth -= 1
        if _state.depth == 0:
            sites.leave_step()
        _state.update_tracing()


def step() -> contextlib.AbstractContextManager[None]:
    """Marks one forward pass. Steps may nest; the outermost counts."""
    return contextlib.nullcontext() if is_compiling() else _StepBlock()


def optimize(model: Model, settings: Settings | None = None, *, frozen: bool = False) -> Model:
    """Makes each call of `model.forward` a step, and returns the same module.

    `frozen` is the promise that its layers no longer change, apart from the values in their tensors. In `auto`, its
    compiled layers are then replayed. The settings default to the environment's.
    """
    settings = settings or Settings.from_env()
    if settings.mode == "auto":
        from hpu_tp import replay

        replay.attach(model, settings).frozen = frozen
    return mark_steps(model)


def mark_steps(model: Model) -> Model:
    bridge.protect_captures()
    sites.note_model(model)
    # Unlike a closure, a partial follows the model into a copy or a pickle.
    model.forward = functools.update_wrapper(functools.partial(_call_as_step, model.forward), model.forward)
    return model


def _call_as_step(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with step():
        return forward(*args, **kwargs)


def trace_captures() -> None:
    """From now on, trace the steps that are captured. Their replays inherit the verdicts at no cost."""
    bridge.protect_captures(_follow_capture)


def _follow_capture(action: str, graph: object) -> None:
    if action != "replay":
        _state.capturing = action == "capture_begin"
        _state.update_tracing()


def live_analysis() -> "LiveAnalysis | None":
    """That of the step in progress, if it is being traced."""
    return _state.analysis
