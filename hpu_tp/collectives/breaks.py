"""What happens to the lazy graph before each collective: a break, an isolating op, both or neither."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hpu_tp import bridge, kinds
from hpu_tp.analysis.verdicts import Verdict
from hpu_tp.collectives import steps
from hpu_tp.collectives.dtypes import without_autocast
from hpu_tp.collectives.sites import current_call
from hpu_tp.plans.gate import Gate
from hpu_tp.plans.trial import UNTRACED
from hpu_tp.settings import Settings


class Breaks:
    """Mode `safe`, on a bridge with lazy collectives.

    No choice made here or in a subclass changes which collectives run, so ranks may differ.
    """

    def __init__(self, settings: Settings, gate: Gate | None = None) -> None:
        self._ones: dict[torch.dtype, Tensor] = {}
        for dtype in (torch.float32, torch.bfloat16):  # The usual ones are uploaded before any capture.
            self._one(dtype)

    def before_writing(self, kind: str, x: Tensor) -> Tensor:
        """The tensor that an in-place collective should work on: `x` itself, or a flat copy."""
        verdict = self._verdict(kind, x, may_drop=True)
        if verdict == "drop":
            return x
        # The sender of a broadcast, and no other rank, may have stored its tensor permuted.
        if verdict == "isolate" or self._is_slow_view(x) or (kind == kinds.BROADCAST and x.dim() > 2):
            x = self.isolated(x)
        if verdict == "keep":
            bridge.mark_step()
        return x

    def before_copies(self, kind: str, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Flat copies, for collectives that share a launch.

        A tensor's own memory may be permuted, and the next launch may overwrite it while a collective still reads it.
        A flattening view is no copy: later releases fold it away.
        """
        keeps = self.keeps_break(kind, tensors)
        copies = [self.isolated(x) for x in tensors]
        if keeps:
            bridge.mark_step()
        return copies

    def keeps_break(self, kind: str, tensors: Sequence[Tensor]) -> bool:
        """For operands that will be copied. The largest decides."""
        return self._verdict(kind, max(tensors, key=lambda x: x.nbytes), may_drop=False) == "keep"

    def isolated(self, x: Tensor) -> Tensor:
        # The factor lives on the device, where no compiler can see its value. A clone would be folded away,
        # and `where` has no fp8 kernel.
        with without_autocast(x):
            return x.reshape(-1) * self._one(x.dtype)

    def _verdict(self, kind: str, x: Tensor, may_drop: bool) -> Verdict:
        return "keep"

    def _is_slow_view(self, x: Tensor) -> bool:
        """The bridge would copy a view out and back in, at one more launch."""
        return bridge.is_view(x)

    def _one(self, dtype: torch.dtype) -> Tensor:
        if dtype not in self._ones:
            with torch.inference_mode(False):
                self._ones[dtype] = torch.ones(1, dtype=dtype, device="cpu").to("hpu")
        return self._ones[dtype]


class StockBreaks(Breaks):
    """Mode `off`: the runners' breaks and no others. A view that is summed in place is left to the bridge."""

    def _verdict(self, kind: str, x: Tensor, may_drop: bool) -> Verdict:
        return "keep" if kinds.KINDS[kind].marked_by_runners else "isolate"

    def _is_slow_view(self, x: Tensor) -> bool:
        return False


class AutoBreaks(Breaks):
    """Mode `auto`: only the breaks that the traced step, the plan or an operand's size asks for."""

    def __init__(self, settings: Settings, gate: Gate | None = None) -> None:
        super().__init__(settings)
        self._gate = gate
        self._isolate_bytes = settings.isolate_bytes
        steps.trace_captures()

    def _verdict(self, kind: str, x: Tensor, may_drop: bool) -> Verdict:
        judgement = steps.traced_judgement(x)
        verdict = judgement.verdict if judgement else "isolate"
        if verdict == "drop" and not may_drop:
            verdict = "isolate"
        may_copy = x.nbytes <= self._isolate_bytes
        if self._gate is None:
            return "keep" if verdict == "isolate" and not may_copy else verdict
        call = current_call(x, steps.traced_producer(x))
        return self._gate.decide(call, verdict, judgement.rule if judgement else UNTRACED, may_copy=may_copy)


BREAKS_OF_MODE: dict[str, type[Breaks]] = {"off": StockBreaks, "safe": Breaks, "auto": AutoBreaks}
