"""A gate stands between mode auto and the safeguards of one rank. It lets only those go that the plan has verified."""

import logging

from hpu_tp.analysis.verdicts import CAUTION, Verdict
from hpu_tp.errors import InputError
from hpu_tp.plans import fit
from hpu_tp.plans.plan_file import Plan
from hpu_tp.settings import Settings

logger = logging.getLogger("hpu_tp")

_MOST_WARNINGS = 5

TRIAL_VARIABLE = "_HPU_TP_TRIAL"
"""Not a setting. `verify` and `tune` give their ranks a folder in it, which goes when the command ends."""

TRIAL_FILE = "trial.json"

UNTRACED = "untraced-step"
"""The rule of a site in a step that no HPU graph captures, where any operand is isolated."""

models: list[fit.ModelIdentity] = []
"""Those that have gone through `hpu_tp.optimize`."""
gates: dict[str, "Gate"] = {}
"""By the digest of their plan. The Communicators that follow one plan share its gate, and so fall back together."""


class Gate:
    """Without a plan it lets every safeguard go. A `strict` one raises where another falls back to mode safe."""

    def __init__(self, plan: Plan | None, path: str | None, rank: int, *, strict: bool = False) -> None:
        self._rank = rank
        self._strict = strict
        self._follow(plan, path)

    def _follow(self, plan: Plan | None, path: str | None) -> None:
        self._plan = plan
        self.path = path
        self.misfit: str | None = None
        """Why it has fallen back."""
        self._models_checked = 0
        self._warnings: set[str] = set()

    def join(self, joined: fit.Joined) -> str | None:
        """For each new Communicator. Returns why the plan does not fit it, for the ranks to agree on."""
        plan = self._plan
        if plan is None:
            return None
        reasons = [
            self.misfit,
            fit.plan_misfit(plan, joined.stack),
            fit.group_misfit(plan, joined.group),
            fit.engine_misfit(plan, joined.engine),
            *(fit.model_misfit(plan, model) for model in models),
        ]
        return next(filter(None, reasons), None)

    def fall_back(self, reason: str) -> None:
        if self._strict:
            raise InputError(
                f"the plan {self.path} does not fit, because {reason}: "
                "run hpu-tp tune again, or unset HPU_TP_STRICT to fall back to mode safe"
            )
        if self.misfit is None:
            self.misfit = reason
            logger.warning(
                "hpu_tp: rank %d falls back to mode safe, because the plan %s does not fit: %s. Run hpu-tp tune again.",
                *(self._rank, self.path, reason),
            )

    def has_fallen_back(self) -> bool:
        """A model may come after its groups, as in vLLM, so this can change."""
        while self._models_checked < len(models):
            self._check_model(models[self._models_checked])
            self._models_checked += 1
        return self.misfit is not None

    def _check_model(self, model: fit.ModelIdentity) -> None:
        if self._plan and (reason := fit.model_misfit(self._plan, model)):
            self.fall_back(reason)

    def decide(self, call: fit.SiteCall, verdict: Verdict, rule: str, *, may_copy: bool) -> Verdict:
        """The more cautious of `verdict` and the plan's. `may_copy` says whether isolating the operand would pay."""
        verdict = max(verdict, self._boldest(call), key=CAUTION.__getitem__)
        if verdict == "isolate" and not may_copy:
            return self._conclude(call, "keep", "too-large")
        return self._conclude(call, verdict, rule)

    def _conclude(self, call: fit.SiteCall, verdict: Verdict, rule: str) -> Verdict:
        return verdict

    def replay_refusal(self) -> str | None:
        if self.has_fallen_back():
            return f"the plan {self.path} does not fit"
        if self._plan is None:
            return None
        if not self._plan.replays:
            why = f" ({self._plan.replay.evidence})" if self._plan.replay else ""
            return f"the plan {self.path} does not approve replay{why}"
        return None if models else "no model has gone through hpu_tp.optimize, so the plan may be for another"

    def breaks_refusal(self) -> str | None:
        """Why no site at all may lose its break."""
        if self.has_fallen_back():
            return f"the plan {self.path} does not fit"
        if self._plan and not self._plan.relaxed:
            return f"the plan {self.path} keeps every break"
        return None

    def _boldest(self, call: fit.SiteCall) -> Verdict:
        if self.has_fallen_back():
            return "keep"
        if (plan := self._plan) is None:
            return "drop"
        if call.site in plan.sites and plan.sites[call.site].verdict == "keep":
            return "keep"
        reason = fit.call_misfit(plan, call)
        if reason is None and plan.models and not models and "#" in call.site:
            reason = f"it was verified in {plan.models[0]}, but no model has gone through hpu_tp.optimize"
        if reason is None:
            return plan.sites[call.site].verdict
        if reason not in self._warnings and len(self._warnings) < _MOST_WARNINGS:
            self._warnings.add(reason)
            self._warn_of_uncovered(call.site, reason)
        return "keep"

    def _warn_of_uncovered(self, site: str, reason: str) -> None:
        logger.warning(
            "hpu_tp: %s keeps its break, as does any site like it, because the plan %s does not cover it: %s.",
            *(site, self.path, reason),
        )


def misfit() -> str | None:
    """Why this rank has fallen back to mode safe, if it has."""
    return next((gate.misfit for gate in gates.values() if gate.has_fallen_back()), None)


def breaks_refusal() -> str | None:
    return next(filter(None, (gate.breaks_refusal() for gate in gates.values())), None)


def replay_refusal(settings: Settings) -> str | None:
    """Why mode auto may not replay this step, or None if it may. The answer can change between steps."""
    if settings.plan and not any(gate.path for gate in gates.values()):
        return f"no hpu_tp.Communicator has checked that the plan {settings.plan} fits"
    for gate in gates.values():
        if refusal := gate.replay_refusal():
            return refusal
    return None
