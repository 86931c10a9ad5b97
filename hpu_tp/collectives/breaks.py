"""What happens to the lazy graph before each collective: a break, an isolating op, both or neither."""

import torch

from hpu_tp import bridge
from hpu_tp.analysis.rules import Verdict
from hpu_tp.collectives import steps
from hpu_tp.collectives.sites import SiteGate, current_site
from hpu_tp.plans.sightings import UNTRACED
from hpu_tp.settings import Settings

# The bridge's autocast runs `mul` in the lower precision, so it would round the product that isolates an operand.
without_autocast = torch._C._DisableAutocast


class Breaks:
    """For a bridge with lazy collectives. No choice made here changes which collectives run, so ranks may differ."""

    def __init__(self, settings: Settings, gate: SiteGate | None = None) -> None:
        self._gate = gate
        self._auto = settings.mode == "auto"
        self._isolate_bytes = settings.isolate_bytes
        self._ones: dict[torch.dtype, torch.Tensor] = {}
        for dtype in (torch.float32, torch.bfloat16):  # The usual ones are uploaded before any capture.
            self._one(dtype)
        if self._auto:
            steps.trace_captures()

    def before_writing(self, x: torch.Tensor, sends_layout: bool = False) -> torch.Tensor:
        """The tensor that an in-place collective should work on: `x` itself, or a flat copy.

        `sends_layout` is for a broadcast, where the sender alone may have stored its tensor permuted.
        """
        verdict = self._verdict(x) if self._auto else "keep"
        if verdict == "drop":
            return x
        # The bridge would copy a view out and back in, at one more launch.
        if verdict == "isolate" or bridge.is_view(x) or (sends_layout and x.dim() > 2):
            x = self.isolated(x)
        if verdict == "keep":
            bridge.mark_step()
        return x

    def before_reading(self, x: torch.Tensor) -> torch.Tensor:
        """A flat tensor for a collective to read.

        It is never `x`'s own memory, which may be permuted, and which the next launch may overwrite too soon (H15).
        """
        if self._auto and self._verdict(x, may_drop=False) != "keep":
            return self.isolated(x)
        flat = x.reshape(-1)
        bridge.mark_step()
        return flat

    def isolated(self, x: torch.Tensor) -> torch.Tensor:
        # The factor lives on the device, where no compiler can see its value. A clone would be folded away,
        # and `where` has no fp8 kernel.
        with without_autocast():
            return x.reshape(-1) * self._one(x.dtype)

    def _verdict(self, x: torch.Tensor, may_drop: bool = True) -> Verdict:
        judgement = steps.traced_judgement(x)
        verdict = judgement.verdict if judgement else "isolate"
        if verdict == "drop" and not may_drop:
            verdict = "isolate"
        if self._gate is None:
            return self._affordable(verdict, x)
        site = current_site()
        allowed = self._gate.limit(site, verdict)
        final = self._affordable(allowed, x)
        rule = "too-large" if final != allowed else judgement.rule if judgement else UNTRACED
        return self._gate.settle(site, final, rule)

    def _affordable(self, verdict: Verdict, x: torch.Tensor) -> Verdict:
        return "keep" if verdict == "isolate" and x.nbytes > self._isolate_bytes else verdict

    def _one(self, dtype: torch.dtype) -> torch.Tensor:
        if dtype not in self._ones:
            with torch.inference_mode(False):
                self._ones[dtype] = torch.ones(1, dtype=dtype, device="cpu").to("hpu")
        return self._ones[dtype]
