"""Finds the fewest sites whose breaks must stay, given a way to run the workload with any set of breaks removed.

A failure is proof, but a clean run is only evidence, since a fault may be intermittent. So the search keeps a
probability for each site and kind of fault, and makes the run that it expects to learn most from. For a fault that
always shows, that is plain bisection. The next run depends only on the history, so a saved history resumes the search.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from hpu_tp.errors import HpuTpError

Relaxed = frozenset[str]
"""The sites that run without their breaks."""
Note = Callable[[str | None], None]
"""Takes one run's failure, or None for a clean run."""
RunCandidate = Callable[[Relaxed, int, Note], None]
"""Makes that many runs, notes each, and stops at the first that fails."""

_RATE = 0.2
_CONFIDENCE = 0.98
_RUNS_AT_ONCE = 5
_MOST_OLD_ESCAPES = 10
_FAILURES_EXPECTED_BEFORE_UNPINNING = 8


class NoPlanError(HpuTpError):
    """The failures cannot be put down to any site."""


def fault_rate(repeats: int) -> float:
    """The rarest fault to allow for: one run in five, or rarer where `repeats` would still catch it."""
    return min(_RATE, 4 / repeats)


def miss_chance(clean_runs: int, rate: float) -> float:
    return (1 - rate) ** clean_runs


@dataclass
class _Outcomes:
    clean: int = 0
    failures: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Found:
    """`pinned` gives each site the failure that came back with it. `clean_runs` are those of the final plan."""

    pinned: dict[str, str]
    clean_runs: int
    runs: int


class Search:
    def __init__(self, sites: Sequence[str], run: RunCandidate, repeats: int) -> None:
        self._sites = sites
        self._run = run
        self._repeats = repeats
        self._rate = fault_rate(repeats)
        self._tallies: dict[Relaxed, _Outcomes] = defaultdict(_Outcomes)
        self._history: list[tuple[Relaxed, bool]] = []
        self.pinned: list[str] = []

    @property
    def runs(self) -> int:
        return len(self._history)

    def remember(self, relaxed: Relaxed, failure: str | None) -> None:
        self._history.append((relaxed, failure is not None))
        tally = self._tallies[relaxed]
        if failure is None:
            tally.clean += 1
        else:
            tally.failures.append(failure)

    def finish(self) -> Found:
        while self._failures_within(self._unpinned()) or not self._passes(self._unpinned()):
            self.pinned.append(self._locate([site for site in self._sites if site not in self.pinned]))
        evidence = {site: failure for site in list(self.pinned) if (failure := self._confirm_or_unpin(site))}
        return Found(evidence, self._tallies[self._unpinned()].clean, self.runs)

    def _unpinned(self) -> Relaxed:
        return frozenset(self._sites).difference(self.pinned)

    def _runs_to_accept(self) -> int:
        """Where one intermittent fault has shown, another is likely."""
        failed = [relaxed for relaxed, tally in self._tallies.items() if tally.failures]
        passed = [relaxed for relaxed, tally in self._tallies.items() if tally.clean]
        return self._repeats * (2 if any(bad <= good for bad in failed for good in passed) else 1)

    def _failures_within(self, relaxed: Relaxed) -> list[str]:
        return [failure for tried, tally in self._tallies.items() if tried <= relaxed for failure in tally.failures]

    def _passes(self, relaxed: Relaxed) -> bool:
        tally = self._tallies[relaxed]
        if (missing := self._runs_to_accept() - tally.clean) > 0:
            self._try(relaxed, missing)
        return not tally.failures

    def _try(self, relaxed: Relaxed, times: int) -> None:
        self._run(relaxed, times, lambda failure: self.remember(relaxed, failure))

    def _locate(self, order: list[str]) -> str:
        """The last site of the shortest prefix of `order` that fails. That also finds a fault that takes two sites."""
        while True:
            steady, intermittent = self._beliefs(order)
            if len(steady) == 1:
                failure = self._tallies[frozenset()].failures[0]
                raise NoPlanError(f"the workload fails even with every break kept, so no plan can help: {failure}")
            if steady[-1] + intermittent[-1] >= _CONFIDENCE:
                return order[len(steady) - 2]
            below = list(zip(itertools.accumulate(steady), itertools.accumulate(intermittent), strict=True))
            lessons = [_entropy(sure + self._rate * maybe) - maybe * _entropy(self._rate) for sure, maybe in below]
            length = lessons.index(max(lessons))
            self._try(frozenset(order[:length]), 1 if sum(steady) > 0.1 else _RUNS_AT_ONCE)

    def _beliefs(self, order: list[str]) -> tuple[list[float], list[float]]:
        """For each length up to one known to fail, the chance that it is the shortest, by the kind of fault."""
        position = {site: index + 1 for index, site in enumerate(order)}
        longest = len(order)
        failures = 0
        old = [0] * (len(order) + 1)
        new = [0] * (len(order) + 1)
        for (relaxed, failed), runs in itertools.groupby(self._history):
            if not failed:
                prefix = sum(1 for _ in itertools.takewhile(relaxed.__contains__, order))
                (new if failures else old)[prefix] += len(list(runs))
            elif relaxed <= position.keys():
                longest = min(longest, max(map(position.__getitem__, relaxed), default=0))
                failures += len(list(runs))
        # Runs from before this failure count only so far. Otherwise a fault that had a lucky streak is never suspected
        # again, and its innocent neighbours are pinned one by one.
        escapes = [min(sum(old[length:]), _MOST_OLD_ESCAPES) + sum(new[length:]) for length in range(longest + 1)]
        steady = [float(count == 0) for count in escapes]
        intermittent = [self._rate**failures * (1 - self._rate) ** count for count in escapes]
        total = sum(steady) + sum(intermittent)
        return [weight / total for weight in steady], [weight / total for weight in intermittent]

    def _confirm_or_unpin(self, site: str) -> str | None:
        """A pin stays only if the plan fails with that one break removed as well, and the failure has come back."""
        relaxed = self._unpinned() | {site}
        tally = self._tallies[relaxed]
        patience = max(round(_FAILURES_EXPECTED_BEFORE_UNPINNING / self._rate), self._runs_to_accept())
        while True:
            if tally.failures and len(self._failures_within(relaxed)) > 1:
                return tally.failures[0]
            if tally.clean >= patience:
                break
            self._try(relaxed, patience - tally.clean)
        if unexplained := self._failures_within(relaxed):
            raise NoPlanError(
                f"a failure did not come back in {patience} runs, so its site is unknown. "
                f"Stay in mode safe, or raise --repeats. The failure: {unexplained[0]}"
            )
        self.pinned.remove(site)
        return None


def _entropy(chance: float) -> float:
    return -sum(p * math.log2(p) for p in (chance, 1 - chance) if p > 0)
