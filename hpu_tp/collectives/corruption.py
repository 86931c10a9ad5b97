"""Deliberate errors, by which `verify` and `tune` prove that an output shows a fault.

Only a rank in a trial imports this. The errors are plain ops, which an HPU graph captures and Dynamo compiles.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._pytree import tree_leaves, tree_map_only

from hpu_tp import bridge
from hpu_tp.analysis.verdicts import Verdict
from hpu_tp.collectives.breaks import AutoBreaks
from hpu_tp.collectives.transport import Transport
from hpu_tp.plans.trial import REPLAY, Replayed
from hpu_tp.plans.trial_gate import TrialGate, trial_gates
from hpu_tp.replay import Replayer


class CorruptingTransport(Transport):
    """While the trial asks for no corruption, it makes exactly the calls of its base."""

    def __init__(self, group: dist.ProcessGroup, gate: TrialGate) -> None:
        super().__init__(group)
        self._gate = gate

    def all_reduce(self, x: Tensor) -> None:
        super().all_reduce(self._operand(x, in_place=True) if is_compiling() else x)

    def traced_all_gather(self, x: Tensor) -> Tensor:
        return super().traced_all_gather(self._operand(x))

    def reduce_scatter(self, output: Tensor, x: Tensor) -> None:
        super().reduce_scatter(output, self._operand(x) if is_compiling() else x)

    def all_to_all(self, output: Tensor, x: Tensor) -> None:
        super().all_to_all(output, self._operand(x) if is_compiling() else x)

    def broadcast(self, x: Tensor, src: int) -> None:
        super().broadcast(self._operand(x, in_place=True) if is_compiling() else x, src)

    def start_all_reduce(self, x: Tensor) -> dist.Work:
        return super().start_all_reduce(self._operand(x, in_place=True))

    def start_all_gather(self, output: Tensor, x: Tensor) -> dist.Work:
        return super().start_all_gather(output, self._operand(x))

    def start_reduce_scatter(self, output: Tensor, x: Tensor) -> dist.Work:
        return super().start_reduce_scatter(output, self._operand(x))

    def start_all_to_all(self, output: Tensor, x: Tensor) -> dist.Work:
        return super().start_all_to_all(output, self._operand(x))

    def start_broadcast(self, x: Tensor, src: int) -> dist.Work:
        return super().start_broadcast(self._operand(x, in_place=True), src)

    def _operand(self, x: Tensor, in_place: bool = False) -> Tensor:
        gate = self._gate
        if gate.corrupts_all:
            is_due = x.is_floating_point() != gate.corrupts_integers
        else:
            is_due = gate.corrupts_site and not x.is_cpu
        if not is_due:
            return x
        wrong = corrupted(x, gate.corruption_size)
        wrong = x.copy_(wrong) if in_place else wrong
        if not is_compiling():
            bridge.mark_step()  # So that no fault of a missing break can pass for this error.
        return wrong


class CorruptingBreaks(AutoBreaks):
    """The break after a layer guards no collective, so its site's error goes into the layer's output."""

    _gate: TrialGate

    def after_layer(self, output: Any) -> Verdict:
        self._gate.corrupts_site = False
        verdict = super().after_layer(output)
        if self._gate.corrupts_site:
            for x in tree_leaves(output):
                if isinstance(x, Tensor) and x.is_floating_point():
                    x.copy_(corrupted(x, self._gate.corruption_size))
        return verdict


@functools.cache
def put_replay_on_trial() -> None:
    """From now on, each replayed step and each failed audit is reported, and the step's output may get an error."""
    plain_step = Replayer.__call__

    def step(replayer: Replayer, /, *args: Any, **kwargs: Any) -> Any:
        replayed_steps = replayer.replayed_steps
        failed_audits = replayer.failed_audits
        followers = [name for name, verdict in replayer.verdicts.items() if verdict.replayed]
        output = plain_step(replayer, *args, **kwargs)
        for gate in trial_gates():
            if replayer.failed_audits > failed_audits:
                changed = next((name for name in followers if not replayer.verdicts[name].replayed), "a layer")
                gate.report(Replayed(f"an audit found that {changed} had changed"))
            if replayer.replayed_steps > replayed_steps:
                gate.report(Replayed())
                if gate.is_corrupted(REPLAY):
                    output = _corrupted_floats(output, gate.corruption_size)
        return output

    Replayer.__call__ = step  # type: ignore[method-assign]


def _corrupted_floats(value: Any, size: float) -> Any:
    return tree_map_only(Tensor, lambda x: corrupted(x, size) if x.is_floating_point() else x, value)


def corrupted(x: Tensor, size: float) -> Tensor:
    """With a size of 0, the same ops change nothing."""
    if x.dtype == torch.bool:
        return x != (size > 0)
    if not (x.is_floating_point() or x.is_complex()):
        return x ^ int(size > 0)
    wide = x.float() if x.element_size() < 4 else x
    # A share of its neighbour, since a norm would undo a common factor, and a softmax a common offset.
    share = max(size, torch.finfo(x.dtype).eps) if size else 0.0  # A smaller one would be rounded away.
    error = wide.reshape(-1).roll(1).reshape(x.shape) * share
    # An infinite neighbour, as in a mask, would make the error anything but small.
    return (wide + torch.where(error.isfinite(), error, 0)).to(x.dtype)
