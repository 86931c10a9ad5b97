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
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import psutil
from msgspec import Struct

from hpu_tp.checks.verify.outputs import Output, Piece
from hpu_tp.checks.verify.workload import FIRST_RUN_SECONDS, Workload, describe_ending
from hpu_tp.launch.job import Job
from hpu_tp.launch.ranks import Deadline, Outcome
from hpu_tp.launch.scratch import scratch_folder
from hpu_tp.plans.trial import FOLDER_VARIABLE, Trial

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

    @classmethod
    def of(cls, arrays: Mapping[str, Any], steps: int, memory: list[tuple[int, int]]) -> "Results":
        np.savez(packed := io.BytesIO(), **arrays)
        return cls(packed.getvalue(), steps, memory)


def orders() -> Iterator[Order]:
    """For a rank's work, which yields empty `Results` once it is ready, and then those of each order."""
    folder = Path(os.environ[FOLDER_VARIABLE])
    for number in itertools.count():
        while not (path := folder / f"{number}.order").exists():
            if (folder / "end").exists():
                return
            time.sleep(_POLL_SECONDS)
        yield msgspec.json.decode(path.read_bytes(), type=Order)


def memory_in_use() -> tuple[int, int]:
    import torch

    return psutil.Process().memory_info().rss, torch.get_device_module("hpu").memory_allocated()


class ResidentWorkload(Workload):
    """`memory` has a sample after each full run: [rank, host or device], in bytes."""

    run_timeout: float | None = None

    def __init__(self) -> None:
        self.memory: list[np.ndarray] = []
        self.steps_per_run = 0
        self._ranks: _Residents | None = None

    @abstractmethod
    def job(self, env: Mapping[str, str]) -> Job[Any, Results | str]: ...

    def starting_trial(self, trial: Trial) -> Trial:
        """The one to start in. Ranks that are up serve every trial that starts alike."""
        return Trial(trial.mode, trial.qk_norm, dry_run=True)

    def describe_ending(self, outcome: Outcome) -> str:
        return describe_ending(outcome)

    def run(self, trial: Trial, folder: Path, tell: Callable[[str], None]) -> Output | str:
        trial.begin(folder)
        start = self.starting_trial(trial)
        try:
            if self._ranks is None or self._ranks.start != start:
                self.close()
                tell(f"starting in mode {start.mode}")
                self._ranks = _Residents(self.job, start)
                self._ranks.receive(FIRST_RUN_SECONDS, tell)
                tell("first run")
                if self.starts_slowly and (trial.mode == "auto" or trial.corruption):
                    # Such a trial may hang, so it must not be the first run, which has hours.
                    self._run_on(self._ranks, self._ranks.folder, tell, brief=False)
            return self._run_on(self._ranks, folder, tell, trial.brief)
        except _EndedError as ended:
            self.close()
            return self.describe_ending(ended.outcome)

    def recover(self, is_sound: Callable[[], bool]) -> None:
        if not (self.starts_slowly and is_sound()):
            self.close()

    def close(self) -> None:
        if self._ranks:
            ranks, self._ranks = self._ranks, None
            ranks.close()

    def _run_on(self, ranks: "_Residents", folder: Path, tell: Callable[[str], None], brief: bool) -> Output:
        is_cold = self.starts_slowly and not ranks.orders  # The first run compiles the buckets that it uses.
        began = time.monotonic()
        ranks.order(folder, brief)
        by_rank = ranks.receive(FIRST_RUN_SECONDS if is_cold else self.run_timeout or self.time_limit, tell)
        if not brief:
            self.slowest = max(self.slowest or 0, time.monotonic() - began)
            self.steps_per_run = by_rank[0].steps
            self.memory.append(np.array([sample for results in by_rank for sample in results.memory]))
        return named([np.load(io.BytesIO(results.arrays), allow_pickle=False) for results in by_rank])


def named(by_rank: list[Mapping[str, np.ndarray]]) -> Output:
    parts = [
        Piece(f"{name} on rank {rank}" if len(by_rank) > 1 else name, arrays[name])
        for name in by_rank[0]
        for rank, arrays in enumerate(by_rank)
    ]
    return {part.name: part for part in parts}


class _EndedError(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class _Residents:
    """A job that is up. `folder` holds the trial that its ranks are in."""

    def __init__(self, make_job: Callable[[Mapping[str, str]], Job[Any, Results | str]], start: Trial) -> None:
        self.start, self.orders = start, 0
        self._deadline, self._idle = Deadline(), False
        with contextlib.ExitStack() as cleanup:
            self.folder = self._home = cleanup.enter_context(scratch_folder("orders"))
            self._job = make_job(start.begin(self._home))
            self._events = cleanup.enter_context(contextlib.closing(self._job.events(self._deadline)))
            self._cleanup = cleanup.pop_all()

    def order(self, folder: Path, brief: bool) -> None:
        order, draft = Order(self.orders, None if folder == self.folder else str(folder), brief), self._home / "draft"
        self.orders, self.folder, self._idle = self.orders + 1, folder, False
        draft.write_bytes(msgspec.json.encode(order))
        draft.rename(self._home / f"{order.number}.order")

    def receive(self, seconds: float, tell: Callable[[str], None]) -> list[Results]:
        self._deadline.restart(seconds)
        by_rank: dict[int, Results] = {}
        while len(by_rank) < self._job.nproc:
            if isinstance(event := next(self._events), Outcome):
                raise _EndedError(event)
            rank, report = event
            if isinstance(report, str):
                tell(report)
            else:
                by_rank[rank] = report
        self._idle = True
        return [by_rank[rank] for rank in sorted(by_rank)]

    def close(self) -> None:
        """Ranks that wait for an order get to release their devices themselves."""
        with self._cleanup:
            if self._idle:
                (self._home / "end").touch()
                self._deadline.restart(_SECONDS_TO_END)
                next(self._events)
