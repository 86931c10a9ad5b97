"""The plan in force in a rank. It holds mode auto to what was verified, and in a trial it reports what happened."""

import logging
import os
from collections.abc import Callable
from typing import Any

import msgspec

from hpu_tp.analysis.verdicts import CAUTION, Verdict
from hpu_tp.plans import fit
from hpu_tp.plans import trial as trials
from hpu_tp.plans.plan_file import Plan, digest, load_plan
from hpu_tp.settings import Settings

logger = logging.getLogger("hpu_tp")

_MOST_WARNINGS = 5

models: list[fit.ModelIdentity] = []
"""Those that have gone through `hpu_tp.optimize`."""
_gates: dict[str, "Gate"] = {}


class Gate:
    """All Communicators of a process that follow one plan share its gate, so they fall back together and say so once.

    Without a plan it allows everything, and is there for a trial.
    """

    def __init__(self, plan: Plan | None, path: str | None, rank: int) -> None:
        self._rank = rank
        self._groups: dict[str, trials.Joined] = {}
        self.corrupt: Callable[[Any, float], Any] | None = None
        """Gives all tensors in a value an error. Whoever starts a trial's collectives sets it, since it needs torch."""
        self._follow(plan, path, os.environ.get(trials.FOLDER_VARIABLE, ""))

    def _follow(self, plan: Plan | None, path: str | None, folder: str) -> None:
        self._plan, self.path, self._folder = plan, path, folder
        self.trial = trial = trials.read_trial(folder)
        self._cautious = trial is not None and (trial.dry_run or trial.mode != "auto")
        self._misfit: str | None = None
        self._models_checked = 0
        self._reported: set[trials.Judged] = set()
        self._warnings: set[str] = set()
        # Plain attributes, since Dynamo reads them and must compile again when they change.
        corruption = trial.corruption if trial else None
        self.corrupts_all = corruption is not None and corruption.site is None
        self.corrupts_integers = corruption is not None and corruption.integers
        self.corruption_size = corruption.size if corruption else 0.0
        self.corrupts_site = False

    def join(self, joined: trials.Joined) -> str | None:
        """For each new Communicator. Returns why the plan does not fit it, for the ranks to agree on."""
        self._groups[joined.group] = joined
        self.report(joined)
        if (plan := self._plan) is None:
            return None
        reasons = (self._misfit, fit.plan_misfit(plan, joined.stack), fit.group_misfit(plan, joined.group))
        return next(filter(None, (*reasons, *(fit.model_misfit(plan, model) for model in models))), None)

    def switch(self, folder: str) -> None:
        trial = trials.read_trial(folder)
        if trial is None:
            raise FileNotFoundError(f"rank {self._rank} cannot see {folder}: all ranks must be on this host")
        self._follow(load_plan(trial.plan) if trial.plan else None, trial.plan, folder)
        for joined in list(self._groups.values()):
            if misfit := self.join(msgspec.structs.replace(joined, mode=trial.mode)):
                self.fall_back(misfit)
        self.has_fallen_back()

    def report(self, sighting: trials.Sighting) -> None:
        if self.trial:
            trials.write_sighting(self._folder, self._rank, sighting)

    def fall_back(self, reason: str) -> None:
        if self._misfit is None:
            self._misfit = reason
            self.report(trials.Unverified(reason, fell_back=True))
            logger.warning(
                "hpu_tp: rank %d falls back to mode safe, because the plan %s does not fit: %s. Run hpu-tp tune again.",
                *(self._rank, self.path, reason),
            )

    def has_fallen_back(self) -> bool:
        """A model may come after its groups, as in vLLM, so this can change."""
        while self._models_checked < len(models):
            model = models[self._models_checked]
            self._models_checked += 1
            self.report(model)
            if self._plan and (reason := fit.model_misfit(self._plan, model)):
                self.fall_back(reason)
        return self._misfit is not None

    def decide(self, call: fit.SiteCall, verdict: Verdict, rule: str, *, may_copy: bool) -> Verdict:
        """The more cautious of `verdict` and the plan's. `may_copy` says whether isolating the operand would pay."""
        verdict = max(verdict, self._boldest(call), key=CAUTION.__getitem__)
        if verdict == "isolate" and not may_copy:
            verdict, rule = "keep", "too-large"
        if self.trial:
            if (judged := trials.Judged(call, verdict, rule)) not in self._reported:
                self._reported.add(judged)
                self.report(judged)
            self.corrupts_site = self.trial.corruption is not None and self.trial.corruption.site == call.site
        return "keep" if self._cautious else verdict

    def replay_refusal(self) -> str | None:
        if self.has_fallen_back():
            return f"the plan {self.path} does not fit"
        if self._cautious:
            return "this run is the baseline of hpu-tp verify or tune"
        if self._plan is None:
            return None
        if not self._plan.replays:
            why = f" ({self._plan.replay.evidence})" if self._plan.replay else ""
            return f"the plan {self.path} does not approve replay{why}"
        return None if models else "no model has gone through hpu_tp.optimize, so the plan may be for another"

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
            self.report(trials.Unverified(f"{call.site} keeps its break, because {reason}", fell_back=False))
            logger.warning(
                "hpu_tp: %s keeps its break, as does any site like it, because the plan %s does not cover it: %s.",
                *(call.site, self.path, reason),
            )
        return "keep"


def gate_for(plan: Plan | None, path: str | None, rank: int) -> Gate | None:
    """None where there is neither a plan nor a trial, and so nothing to ask."""
    if plan is None and trials.read_trial(os.environ.get(trials.FOLDER_VARIABLE, "")) is None:
        return None
    if (key := digest(plan)) not in _gates:
        _gates[key] = Gate(plan, path, rank)
    return _gates[key]


def switch_trial(folder: str) -> None:
    """Moves a rank that started in one trial to another. The caller must drop its HPU graphs, which hold verdicts."""
    for gate in _gates.values():
        if gate.trial:
            gate.switch(folder)


def replay_refusal(settings: Settings) -> str | None:
    """Why mode auto may not replay this step, or None if it may. The answer can change between steps."""
    if settings.plan and not any(gate.path for gate in _gates.values()):
        return f"no hpu_tp.Communicator has checked that the plan {settings.plan} fits"
    for gate in _gates.values():
        if refusal := gate.replay_refusal():
            return refusal
    return None


def note_replayed_step() -> None:
    for gate in _gates.values():
        gate.report(trials.Replayed())


def replayed_output(output: Any) -> Any:
    """What a replayed step returns: `output`, unless a trial tests whether an error there would be noticed."""
    for gate in _gates.values():
        corruption = gate.trial and gate.trial.corruption
        if corruption and corruption.site == trials.REPLAY and gate.corrupt:
            return gate.corrupt(output, corruption.size)
    return output


def note_replay_failure(reason: str) -> None:
    for gate in _gates.values():
        gate.report(trials.Replayed(reason))
