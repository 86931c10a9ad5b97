"""Runs the probe's cases on fresh ranks, starts new ones after a hang or a crash, and judges what they saw."""

import os
from collections import Counter
from collections.abc import Callable, Sequence

from hpu_tp import bridge
from hpu_tp.checks.probe.cases import SETUPS, Heading, ProbeRequest, Raised, Record, Seen, Setup, Started
from hpu_tp.checks.probe.rank import probe_rank
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.launch.job import Job
from hpu_tp.launch.ranks import Deadline, Outcome
from hpu_tp.plans.fit import relevant_flags
from hpu_tp.plans.probe_file import Case, Costs, Probe, Status
from hpu_tp.settings import PREFIX, given_values

MAX_RANKS = 16  # The cases' sums stay exact in bf16 up to here.
MAX_RESTARTS = 10
_MAX_FAILED_STARTS = 2
START_UP_SECONDS = 300.0


class Prober:
    """`on_progress` gets a stage, the cases done and their number. `on_trouble` gets text that may name paths."""

    def __init__(
        self,
        *,
        nproc: int,
        emulate: bool,
        timeout: float,
        on_progress: Callable[[str, int, int], None],
        on_trouble: Callable[[str], None],
    ) -> None:
        if not 2 <= nproc <= MAX_RANKS:
            raise InputError(f"--nproc {nproc} is not valid for a probe: use a number from 2 to {MAX_RANKS}")
        if not emulate and not bridge.installed():
            raise InputError(
                "Intel's habana_frameworks is not installed: use Intel's Gaudi container, or pass --emulate"
            )
        self._nproc, self._emulate, self._timeout = nproc, emulate, timeout
        self._on_progress, self._on_trouble = on_progress, on_trouble
        self._started: Started | None = None
        self._seen: dict[str, Seen] = {}
        self._records: list[list[Record]] = []  # Of the latest ranks.
        self._starts: Counter[Setup] = Counter()
        self._failed_starts: Counter[Setup] = Counter()

    def run(self) -> Probe:
        started = self._run_ranks("plain")
        for setup in SETUPS:
            while self._left(started, setup) and self._may_start(setup):
                self._run_ranks(setup)
        return assemble(started, self._seen, self._nproc)

    def _left(self, started: Started, setup: Setup) -> list[Heading]:
        return ProbeRequest(setup, list(self._seen)).remaining(started.headings)

    def _may_start(self, setup: Setup) -> bool:
        return self._starts[setup] <= MAX_RESTARTS and self._failed_starts[setup] < _MAX_FAILED_STARTS

    def _run_ranks(self, setup: Setup) -> Started:
        self._starts[setup] += 1
        self._records = [[] for _ in range(self._nproc)]
        outcome = self._launch(ProbeRequest(setup, list(self._seen)))
        diagnosis = outcome.diagnosis
        if self._started is None:
            raise HpuTpError(f"the ranks did not start, so nothing was probed: try hpu-tp doctor\n{diagnosis}")
        if not self._all_started():
            self._failed_starts[setup] += 1
            self._on_trouble(f"New ranks did not start.\n{diagnosis}")
        elif left := self._left(self._started, setup):
            self._seen[left[0].key] = seen = self._breakdown(outcome)
            self._on_trouble(f"{left[0].key}: {seen.detail}.\n{diagnosis}")
        return self._started

    def _launch(self, request: ProbeRequest) -> Outcome:
        """The deadline counts whole cases, since a rank that is stuck on a device may spin."""
        deadline = Deadline(START_UP_SECONDS)

        def keep(rank: int, record: Record) -> None:
            self._records[rank].append(record)
            self._collect()
            if self._all_started():
                deadline.restart(self._timeout)

        # A plan or a trace of the user's would change what is probed.
        env = {PREFIX + name.upper(): "" for name in given_values()} | SETUPS[request.setup]
        return Job(probe_rank, request, self._nproc, self._emulate, env).run(keep, deadline)

    def _collect(self) -> None:
        records = self._records
        if self._started is None and self._all_started():
            self._started = next(record for record in records[0] if isinstance(record, Started))
        outcomes = ([record for record in of_rank if isinstance(record, Seen)] for of_rank in records)
        self._seen.update({by_rank[0].key: merge(by_rank) for by_rank in zip(*outcomes, strict=False)})
        if self._started:
            self._on_progress("Probing", len(self._seen), len(self._started.headings))

    def _all_started(self) -> bool:
        return sum(isinstance(of_rank[0], Started) for of_rank in self._records if of_rank) == self._nproc

    def _breakdown(self, outcome: Outcome) -> Seen:
        if outcome.hung:
            return Seen("hangs", False, f"it did not end within {self._timeout:g} s")
        raised = {rank: last.error for rank, (*_, last) in enumerate(self._records) if isinstance(last, Raised)}
        causes = [
            f"rank {rank} raised {raised[rank]}" if rank in raised else f"rank {rank} ended with status {status}"
            for rank, status in enumerate(outcome.statuses)
            if rank in raised or status is not None
        ]
        return Seen("crashes", False, ", ".join(causes))


def merge(by_rank: Sequence[Seen]) -> Seen:
    """The worst that any rank saw. Of timings, that is the longest time or the lowest rate."""

    def slowness(seen: Seen) -> float:
        return next((value if name.endswith("_us") else -value for name, value in seen.figures.items()), 0)

    return max(by_rank, key=lambda seen: (not seen.ok, not seen.spares_rules, bool(seen.observed), slowness(seen)))


def assemble(started: Started, seen: dict[str, Seen], world_size: int) -> Probe:
    return Probe(
        device=started.device,
        torch_version=started.torch_version,
        world_size=world_size,
        stack=started.stack,
        flags=relevant_flags(os.environ),
        costs=Costs(**{name: value for each in seen.values() for name, value in each.figures.items()}),
        cases=[_judge(heading, seen.get(heading.key)) for heading in started.headings],
    )


def _judge(heading: Heading, seen: Seen | None) -> Case:
    if seen is None:
        return Case(heading.section, heading.name, heading.predicted, "", "not-run", heading.rules)
    status: Status
    if seen.skipped:
        status = "skipped"
    elif heading.must_hold:
        status = "agrees" if seen.ok else "contradicts"
    elif heading.section == "hazards":
        status = "not-shown" if seen.ok else "agrees"
    else:
        status = "agrees" if seen.ok else "skipped"
    rules = heading.rules if status == "contradicts" and not seen.spares_rules else ()
    return Case(heading.section, heading.name, heading.predicted, seen.observed, status, rules, seen.detail)
