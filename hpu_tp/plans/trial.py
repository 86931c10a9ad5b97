"""A trial: what `verify` or `tune` asks of a workload's ranks, and what the ranks report. Both lie in one folder."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec import Struct

from hpu_tp.analysis.verdicts import Verdict
from hpu_tp.plans.fit import Joined, ModelIdentity, SiteCall
from hpu_tp.plans.gate import TRIAL_FILE, TRIAL_VARIABLE
from hpu_tp.plans.plan_file import PlanStack
from hpu_tp.settings import Mode, QkNorm

REPLAY = "replay"
"""In compile mode there is this one safeguard to remove, in place of the sites' breaks, and it counts as a site."""


class Corruption(Struct, frozen=True):
    """A deliberate error, of relative `size`, in the operand at `site`, or in the result of a replayed step.

    Without a site it is in every floating-point operand, or with `integers` in every other one.
    """

    size: float
    site: str | None = None
    integers: bool = False


class Trial(Struct, frozen=True):
    """In a `dry_run`, mode auto judges and reports each site, but keeps every break and guard.

    A `brief` run may end after its first few steps.
    """

    mode: Mode
    qk_norm: QkNorm
    plan: str | None = None
    dry_run: bool = False
    corruption: Corruption | None = None
    brief: bool = False

    def begin(self, folder: Path) -> dict[str, str]:
        """Returns the variables for a process that starts in this trial."""
        (folder / TRIAL_FILE).write_bytes(msgspec.json.encode(self))
        settings = {"HPU_TP_MODE": self.mode, "HPU_TP_QK_NORM": self.qk_norm, "HPU_TP_PLAN": self.plan or ""}
        return {**settings, TRIAL_VARIABLE: str(folder)}


def read_trial(folder: str) -> Trial | None:
    path = Path(folder, TRIAL_FILE)
    return msgspec.json.decode(path.read_bytes(), type=Trial) if folder and path.is_file() else None


class Judged(Struct, frozen=True, tag=True):
    call: SiteCall
    verdict: Verdict
    rule: str


class Unverified(Struct, frozen=True, tag=True):
    """The plan does not cover a call, or with `fell_back` does not fit at all."""

    reason: str
    fell_back: bool


class Replayed(Struct, frozen=True, tag=True):
    """One step, or with a `failure` the end of replay."""

    failure: str | None = None


Observation = Joined | ModelIdentity | Judged | Unverified | Replayed


@dataclass
class Observations:
    """Of all ranks together. `sites` is in the order of the program."""

    stacks: list[PlanStack] = field(default_factory=list)
    engine: dict[str, str] = field(default_factory=dict)
    modes: set[str] = field(default_factory=set)
    groups: set[str] = field(default_factory=set)
    models: set[str] = field(default_factory=set)
    sources: set[str] = field(default_factory=set)
    sites: dict[str, set[Judged]] = field(default_factory=dict)
    fallback: str | None = None
    uncovered: str | None = None
    replay_failure: str | None = None
    replayed_by_rank: Counter[str] = field(default_factory=Counter)

    @property
    def relaxed(self) -> list[str]:
        """The sites that lost their breaks, or in a dry run would have."""
        return [name for name, calls in self.sites.items() if any(each.verdict != "keep" for each in calls)]

    @property
    def replayed_steps(self) -> int:
        """On the rank that replayed the fewest."""
        return min(self.replayed_by_rank.values(), default=0)

    def take(self, folder: Path) -> "Observations":
        """Adds what the ranks have written since the last call. Call it between runs."""
        for path in sorted(folder.glob("*.jsonl")):
            for line in path.read_bytes().split(b"\n")[:-1]:  # A killed rank may leave half a line.
                self._add(path.stem, msgspec.json.decode(line, type=Observation))
            path.unlink()
        return self

    def _add(self, rank: str, observation: Observation) -> None:
        self.replayed_by_rank[rank] += observation == Replayed()
        if isinstance(observation, Joined):
            self.groups.add(observation.group)
            self.engine.update(observation.engine)
            self.modes.add(observation.mode)
            if observation.stack not in self.stacks:
                self.stacks.append(observation.stack)
        elif isinstance(observation, ModelIdentity):
            self.models.add(observation.name)
            self.sources.update(observation.sources)
        elif isinstance(observation, Judged):
            self.sites.setdefault(observation.call.site, set()).add(observation)
            self.sources.update(observation.call.sources)
        elif isinstance(observation, Replayed):
            self.replay_failure = self.replay_failure or observation.failure
        elif observation.fell_back:
            self.fallback = observation.reason
        else:
            self.uncovered = self.uncovered or observation.reason


def write_observation(folder: str, rank: int, observation: Observation) -> None:
    with Path(folder, f"{rank:06}.jsonl").open("ab") as file:
        file.write(msgspec.json.encode(observation) + b"\n")
