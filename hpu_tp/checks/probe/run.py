"""Runs the probe's cases on fresh ranks, starts new ones after a hang or a crash, and judges what they saw.

The ranks run this module too. It imports torch late, since that may load the bridge.
"""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import msgspec

from hpu_tp import bridge
from hpu_tp.checks.probe.cases import SETUPS, Heading, ProbeRequest, Seen, Started
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.launch.job import Job, joined_world
from hpu_tp.launch.ranks import Deadline, Outcome
from hpu_tp.plans.fit import relevant_flags
from hpu_tp.plans.probe_file import Case, Costs, Probe, Status
from hpu_tp.settings import PREFIX, given_values

MAX_RANKS = 16  # The cases' sums stay exact in bf16 up to here.
MAX_RESTARTS = 10
_MAX_FAILED_STARTS = 2
START_UP_SECONDS = 300.0


@dataclass
class Prober:
    """`on_progress` gets a stage, the cases done and their number."""

    nproc: int
    emulate: bool
    timeout: float
    on_progress: Callable[[str, int, int], None]

    def run(self) -> Probe:
        if not 2 <= self.nproc <= MAX_RANKS:
            raise InputError(f"--nproc {self.nproc} is not valid for a probe: use a number from 2 to {MAX_RANKS}")
        if not self.emulate:
            bridge.require()
        first: Started | None = None
        seen: dict[str, Seen] = {}
        for setup in SETUPS:
            failed_starts = 0
            for _ in range(1 + MAX_RESTARTS):
                request = ProbeRequest(setup, list(seen))
                if failed_starts == _MAX_FAILED_STARTS or (first and not request.remaining(first.headings)):
                    break
                started = self._run_ranks(request, seen, first)
                first, failed_starts = first or started, failed_starts + (started is None)
        assert first is not None
        return assemble(first, seen, self.nproc)

    def _run_ranks(self, request: ProbeRequest, seen: dict[str, Seen], first: Started | None) -> Started | None:
        """Adds to `seen` each case that all ranks report, and the one that ends them. None if they did not start."""
        deadline = Deadline(START_UP_SECONDS)  # Then it counts whole cases, since a rank stuck on a device may spin.
        started: dict[int, Started] = {}
        reports: dict[str, dict[int, Seen]] = {}

        def keep(rank: int, record: Started | Seen) -> None:
            if isinstance(record, Started):
                started[rank] = record
            else:
                by_rank = reports.setdefault(record.key, {})
                by_rank[rank] = record
                if len(by_rank) == self.nproc:
                    seen[record.key] = merge([by_rank[number] for number in range(self.nproc)])
            if len(started) == self.nproc:
                deadline.restart(self.timeout)
                self.on_progress("Probing", len(seen), len((first or started[0]).headings))

        # A plan or a trace of the user's would change what is probed.
        env = {PREFIX + name.upper(): "" for name in given_values()} | SETUPS[request.setup]
        outcome = Job(probe_rank, request, self.nproc, self.emulate, env).run(keep, deadline)
        diagnosis = outcome.diagnosis
        if len(started) < self.nproc:
            if first is None:
                raise HpuTpError(f"the ranks did not start, so nothing was probed: try hpu-tp doctor\n{diagnosis}")
            print(f"New ranks did not start.\n{diagnosis}", file=sys.stderr)
            return None
        if left := ProbeRequest(request.setup, list(seen)).remaining((first or started[0]).headings):
            seen[left[0].key] = breakdown = self._breakdown(outcome)
            print(f"{left[0].key}: {breakdown.detail}.\n{diagnosis}", file=sys.stderr)
        return started[0]

    def _breakdown(self, outcome: Outcome) -> Seen:
        if outcome.hung:
            return Seen("hangs", False, f"it did not end within {self.timeout:g} s")
        causes = []
        for rank, (status, error) in enumerate(zip(outcome.statuses, outcome.errors, strict=True)):
            if error:  # Only its type, since its message may hold a path or a host's name.
                causes.append(f"rank {rank} raised {error.partition(':')[0]}")
            elif status is not None:
                causes.append(f"rank {rank} ended with status {status}")
        return Seen("crashes", False, ", ".join(causes))


def probe_rank(request: ProbeRequest) -> Iterator[Started | Seen]:
    bridge.enable_lazy_collectives()
    with joined_world("gaudi"):
        yield from run_experiments(request)


def run_experiments(request: ProbeRequest) -> Iterator[Started | Seen]:
    """Call it with the world group ready."""
    import torch

    from hpu_tp.checks.probe import costs, hazards, isolation, launches, rules, tools
    from hpu_tp.tracing.recorder import current_stack

    stack = current_stack()
    # Without lazy collectives no break can be saved, and there is only the rule that says so.
    parts = (launches, hazards, isolation, rules, costs) if stack.group == "lazy" else [rules]
    experiments = dict(experiment for part in parts for experiment in part.experiments(stack))
    with torch.inference_mode():
        tools.warm_up()
        device = torch.get_device_module("hpu").get_device_name()
        yield Started(device, str(torch.__version__), stack, list(experiments))
        for heading in request.remaining(list(experiments)):
            # No rank runs ahead, so a hang or a crash belongs to the first case that some rank has not reported.
            tools.meet_on_host()
            seen = experiments[heading]()
            bridge.synchronize()
            yield msgspec.structs.replace(seen, key=heading.key)
        tools.meet_on_host()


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
