"""What each mode does to the lazy graph before a collective: a break, an isolating op, both or neither."""

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from hpu_tp import bridge, kinds
from hpu_tp.analysis.verdicts import Verdict
from hpu_tp.collectives import steps
from hpu_tp.collectives.sites import current_call
from hpu_tp.plans.gate import UNTRACED, Gate
from hpu_tp.settings import Settings

LAYER_END = "layer-end"
"""In a plan, the rule of a break after a layer that launches compute and guards no collective."""


class Breaks:
    """Mode `safe`, on a bridge with lazy collectives.

    No choice made here or in a subclass changes which collectives run, so ranks may differ.
    """

    def __init__(self, settings: Settings, gate: Gate | None) -> None:
        self._gate = gate
        self._isolate_bytes = settings.isolate_bytes

    def verdict(self, kind: str, x: Tensor, may_drop: bool) -> Verdict:
        return "keep"

    def is_slow_view(self, x: Tensor) -> bool:
        """The bridge would copy a view out and back in, at one more launch."""
        return bridge.is_view(x)


class StockBreaks(Breaks):
    """Mode `off`: the runners' breaks and no others. A view that is summed in place is left to the bridge."""

    def verdict(self, kind: str, x: Tensor, may_drop: bool) -> Verdict:
        return "keep" if kinds.KINDS[kind].marked_by_runners else "isolate"

    def is_slow_view(self, x: Tensor) -> bool:
        return False


class AutoBreaks(Breaks):
    """Mode `auto`: only the breaks that the traced step, the plan or an operand's size asks for."""

    def __init__(self, settings: Settings, gate: Gate | None) -> None:
        super().__init__(settings, gate)
        steps.trace_captures()

    def verdict(self, kind: str, x: Tensor, may_drop: bool) -> Verdict:
        analysis = steps.live_analysis()
        verdict: Verdict = "isolate"
        rule = UNTRACED
        if analysis:
            judgement = analysis.judge(x)
            verdict = judgement.verdict
            rule = judgement.rule
        if verdict == "drop" and not may_drop:
            verdict = "isolate"
        may_copy = x.nbytes <= self._isolate_bytes
        if self._gate is None:
            return "keep" if verdict == "isolate" and not may_copy else verdict
        call = current_call(x, analysis.producer(x) if analysis else "")
        return self._gate.decide(call, verdict, rule, may_copy=may_copy)

    def after_layer(self, output: Any) -> Verdict:
        """The verdict on a runner's break after a layer."""
        analysis = steps.live_analysis()
        x = next((leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)), None)
        if analysis is None or x is None or not analysis.is_needless():
            return "keep"
        if self._gate is None:
            return "drop"
        return self._gate.decide(current_call(x, analysis.producer(x)), "drop", LAYER_END, may_copy=True)


BREAKS_OF_MODE: dict[str, type[Breaks]] = {"off": StockBreaks, "safe": Breaks, "auto": AutoBreaks}
