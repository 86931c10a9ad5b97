"""The gate of a rank that `verify` or `tune` has started. It reports what it sees, and says where to put errors."""

import msgspec

from hpu_tp.analysis.verdicts import Verdict
from hpu_tp.plans import fit
from hpu_tp.plans.gate import Gate, gates
from hpu_tp.plans.plan_file import Plan, load_plan
from hpu_tp.plans.trial import Judged, Observation, Unverified, read_trial, write_observation


class TrialGate(Gate):
    def __init__(self, plan: Plan | None, path: str | None, rank: int, folder: str) -> None:
        super().__init__(plan, path, rank)
        self._groups: dict[str, fit.Joined] = {}
        self._begin(folder)

    def _begin(self, folder: str) -> None:
        trial = read_trial(folder)
        if trial is None:
            raise FileNotFoundError(f"rank {self._rank} cannot see {folder}: all ranks must be on this host")
        self.trial = trial
        self._folder = folder
        self._keeps_safeguards = trial.dry_run or trial.mode != "auto"
        self._reported: set[Judged] = set()
        # Plain attributes, since Dynamo reads them and must compile again when they change.
        corruption = trial.corruption
        self.corrupts_all = corruption is not None and corruption.site is None
        self.corrupts_integers = corruption is not None and corruption.integers
        self.corruption_size = corruption.size if corruption else 0.0
        self.corrupts_site = False

    def switch(self, folder: str) -> None:
        self._begin(folder)
        path = self.trial.plan
        self._follow(load_plan(path) if path else None, path)
        for joined in list(self._groups.values()):
            if misfit := self.join(msgspec.structs.replace(joined, mode=self.trial.mode)):
                self.fall_back(misfit)
        self.has_fallen_back()

    def report(self, observation: Observation) -> None:
        write_observation(self._folder, self._rank, observation)

    def is_corrupted(self, site: str) -> bool:
        return self.trial.corruption is not None and self.trial.corruption.site == site

    def join(self, joined: fit.Joined) -> str | None:
        self._groups[joined.group] = joined
        self.report(joined)
        return super().join(joined)

    def fall_back(self, reason: str) -> None:
        if self.misfit is None:
            self.report(Unverified(reason, fell_back=True))
        super().fall_back(reason)

    def replay_refusal(self) -> str | None:
        if self._keeps_safeguards and not self.has_fallen_back():
            return "this run is the baseline of hpu-tp verify or tune"
        return super().replay_refusal()

    def _check_model(self, model: fit.ModelIdentity) -> None:
        self.report(model)
        super()._check_model(model)

    def _conclude(self, call: fit.SiteCall, verdict: Verdict, rule: str) -> Verdict:
        judged = Judged(call, verdict, rule)
        if judged not in self._reported:
            self._reported.add(judged)
            self.report(judged)
        self.corrupts_site = self.is_corrupted(call.site)
        return "keep" if self._keeps_safeguards else verdict

    def _warn_of_uncovered(self, site: str, reason: str) -> None:
        self.report(Unverified(f"{site} keeps its break, because {reason}", fell_back=False))
        super()._warn_of_uncovered(site, reason)


def trial_gates() -> list[TrialGate]:
    return [gate for gate in gates.values() if isinstance(gate, TrialGate)]


def switch_trial(folder: str) -> None:
    """Moves a rank that started in one trial to another. The caller must drop its HPU graphs, which hold verdicts."""
    for gate in trial_gates():
        gate.switch(folder)
