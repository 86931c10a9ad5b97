"""Workloads whose ranks stay up between trials, since a start costs far more than a run.

The ranks' job is to take one order after another from the folder of the trial that they started in, and to answer each
with the results of a run. Meanwhile they may report in words how far they have come.
"""

import contextlib
import io
import itertools
import os
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import psutil
from msgspec import Struct

from hpu_tp.checks.verify.outputs import Output, Piece
from hpu_tp.checks.verify.workload import FIRST_RUN_SECONDS, Check, Workload, describe_ending
from hpu_tp.launch.job import Job
from hpu_tp.launch.ranks import Deadline, Outcome
from hpu_tp.launch.scratch import scratch_folder
from hpu_tp.plans import trial_gate
from hpu_tp.plans.gate import TRIAL_VARIABLE
from hpu_tp.plans.trial import Trial

MEAN_DELAY_SECONDS = 0.002
"""Each rank waits for a random time before each step, so that the ranks reach their collectives apart."""
_POLL_SECONDS = 0.01
_SECONDS_TO_END = 120.0


class Order(Struct, frozen=True):
    """One run. With `switch_to`, the ranks first move to the trial in that folder."""

    number: int
    switch_to: str | None
    brief: bool


class Results(Struct, frozen=True):
    """`memory` has the bytes in use on the host and on the device, for each rank that these results speak for."""

    arrays: bytes = b""
    steps: int = 0
    memory: list[tuple[int, int]] = []
    checks: list[Check] = []
    # These come with the first results, from ranks that know better than the workload.
    tolerance: float | None = None
    has_collectives: bool = True

    @classmethod
    def of(
        cls, arrays: Mapping[str, Any], steps: int, memory: list[tuple[int, int]], checks: Sequence[Check] = ()
    ) -> "Results":
        np.savez(packed := io.BytesIO(), **arrays)
        return cls(packed.getvalue(), steps, memory, list(checks))

    def unpacked(self) -> Mapping[str, np.ndarray]:
        return np.load(io.BytesIO(self.arrays), allow_pickle=False)


def orders() -> Iterator[Order]:
    """For a rank's work, which yields empty `Results` once it is ready, and then those of each order."""
    folder = Path(os.environ[TRIAL_VARIABLE])
    for number in itertools.count():
        while not (path := folder / f"{number}.order").exists():
            if (folder / "end").exists():
                return
            time.sleep(_POLL_SECONDS)
        yield msgspec.json.decode(path.read_bytes(), type=Order)


def switch_trial(folder: str, model: Any) -> None:
    """The model's HPU graphs hold the last trial's verdicts, so they go."""
    trial_gate.switch_trial(folder)
    if clear_graphs := getattr(model, "clear_cache", None):
        clear_graphs()


def memory_in_use(_worker: object = None) -> tuple[int, int]:
    import torch

    return psutil.Process().memory_info().rss, torch.get_device_module("hpu").memory_allocated()


class ResidentWorkload(Workload):
    """`memory` has a sample after each full run: [rank, host or device], in bytes."""

    run_timeout: float | None = None

    def __init__(self) -> None:
        self.memory: list[np.ndarray] = []
        self.steps_per_run = 0
        self._start: Trial | None = None  # The trial that the ranks started in, while they are up and answer.
        self._deadline, self._cleanup = Deadline(), contextlib.ExitStack()

    @abstractmethod
    def job(self, env: Mapping[str, str]) -> Job[Any, Results | str]: ...

    def starting_trial(self, trial: Trial) -> Trial:
        """The one to start in. Ranks that are up serve every trial that starts alike."""
        return Trial(trial.mode, trial.qk_norm, dry_run=True)

    def describe_ending(self, outcome: Outcome) -> str:
        return describe_ending(outcome)

    def run(self, trial: Trial, folder: Path, tell: Callable[[str], None]) -> Output | str:
        trial.begin(folder)
        try:
            if (start := self.starting_trial(trial)) != self._start:
                self._start_ranks(start, tell)
                if self.starts_slowly:
                    # The first run is discarded. It has hours to compile, and may round otherwise than later ones.
                    self._order_run(self._home, tell, brief=False)
            return self._order_run(folder, tell, trial.brief)
        except _EndedError as ended:
            self.close()
            return str(ended)

    def recover(self, is_sound: Callable[[], bool]) -> None:
        if not (self.starts_slowly and is_sound()):
            self.close()

    def close(self) -> None:
        """Ranks that wait for an order get to release their devices themselves."""
        start, self._start = self._start, None
        with self._cleanup:
            if start:
                (self._home / "end").touch()
                self._deadline.restart(_SECONDS_TO_END)
                next(self._events)

    def _start_ranks(self, start: Trial, tell: Callable[[str], None]) -> None:
        self.close()
        tell(f"starting in mode {start.mode}")
        self._home = self._trial_folder = self._cleanup.enter_context(scratch_folder("orders"))
        job = self.job(start.begin(self._home))
        self._events = self._cleanup.enter_context(contextlib.closing(job.events(self._deadline)))
        self._answering_ranks, self._orders = job.nproc, 0
        ready = self._receive(FIRST_RUN_SECONDS, tell)[0]
        self.tolerance = ready.tolerance or self.tolerance
        self.has_collectives = ready.has_collectives
        self._start = start
        tell("the ranks are up")

    def _order_run(self, folder: Path, tell: Callable[[str], None], brief: bool) -> Output:
        is_cold = self.starts_slowly and not self._orders  # The first run compiles the buckets that it uses.
        order = Order(self._orders, None if folder == self._trial_folder else str(folder), brief)
        self._orders, self._trial_folder, began = self._orders + 1, folder, time.monotonic()
        (draft := self._home / "draft").write_bytes(msgspec.json.encode(order))
        draft.rename(self._home / f"{order.number}.order")
        by_rank = self._receive(FIRST_RUN_SECONDS if is_cold else self.run_timeout or self.time_limit, tell)
        if not brief:
            self.slowest = max(self.slowest or 0, time.monotonic() - began)
            self.steps_per_run = by_rank[0].steps
            # Of each check, the first failure among the ranks, if there is one.
            alike = zip(*(results.checks for results in by_rank), strict=True)
            self.own_checks = [max(checks, key=lambda check: check.ok is False) for checks in alike]
            self.memory.append(np.array([sample for results in by_rank for sample in results.memory]))
        return named([results.unpacked() for results in by_rank])

    def _receive(self, seconds: float, tell: Callable[[str], None]) -> list[Results]:
        self._deadline.restart(seconds)
        start, self._start = self._start, None  # Unless all answer, there is no point in waiting for them to end.
        by_rank: dict[int, Results] = {}
        while len(by_rank) < self._answering_ranks:
            if isinstance(event := next(self._events), Outcome):
                raise _EndedError(self.describe_ending(event))
            rank, report = event
            if isinstance(report, str):
                tell(report)
            else:
                by_rank[rank] = report
        self._start = start
        return [by_rank[rank] for rank in sorted(by_rank)]


def named(by_rank: list[Mapping[str, np.ndarray]]) -> Output:
    parts = [
        Piece(f"{name} on rank {rank}" if len(by_rank) > 1 else name, arrays[name])
        for name in by_rank[0]
        for rank, arrays in enumerate(by_rank)
    ]
    return {part.name: part for part in parts}


class _EndedError(Exception):
    """Says how the ranks ended before they had answered."""
