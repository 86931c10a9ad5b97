"""Workloads whose ranks stay up between trials, since a start costs far more than a run.

The ranks' job is to take one order after another from a folder, and to answer each with the results of a run.
"""

import contextlib
import io
import itertools
import queue
import threading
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
from hpu_tp.checks.verify.workload import (
    FIRST_RUN_SECONDS,
    Accept,
    Workload,
    describe_ending,
    describe_overdue,
    time_limit,
)
from hpu_tp.launch.job import Job
from hpu_tp.launch.ranks import Outcome
from hpu_tp.launch.scratch import scratch_folder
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

    @classmethod
    def of(cls, arrays: Mapping[str, Any], steps: int, memory: list[tuple[int, int]]) -> "Results":
        np.savez(packed := io.BytesIO(), **arrays)
        return cls(packed.getvalue(), steps, memory)


def orders_in(folder: str) -> Iterator[Order]:
    """For a rank's work, which yields empty `Results` once it is ready, and then those of each order."""
    for number in itertools.count():
        path = Path(folder, f"{number}.order")
        while not path.exists():
            if Path(folder, "end").exists():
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
        self._slowest: float | None = None

    @abstractmethod
    def job(self, orders: str, env: Mapping[str, str]) -> Job[Any, Results]: ...

    def starting_trial(self, trial: Trial) -> Trial:
        """The one to start in. Ranks that are up serve every trial that starts alike."""
        return Trial(trial.mode, trial.qk_norm, dry_run=True)

    def describe_ending(self, outcome: Outcome) -> str:
        return describe_ending(outcome)

    def run(self, trial: Trial, folder: Path, times: int, accept: Accept) -> str | None:
        trial.begin(folder)
        try:
            ranks = self._ranks_for(trial)
            for index in range(times):
                if not accept(self._run_once(ranks, None if index else folder, trial.brief)):
                    break
        except _EndedError as ended:
            self.close()
            return ended.outcome if isinstance(ended.outcome, str) else self.describe_ending(ended.outcome)
        return None

    def recover(self, is_sound: Callable[[], bool]) -> None:
        if not (self.starts_slowly and is_sound()):
            self.close()

    def close(self) -> None:
        if self._ranks:
            ranks, self._ranks = self._ranks, None
            ranks.close()

    def _ranks_for(self, trial: Trial) -> "_Residents":
        start = self.starting_trial(trial)
        if self._ranks is None or self._ranks.start != start:
            self.close()
            self._ranks = _Residents(self.job, start)
            self._ranks.receive(FIRST_RUN_SECONDS)
            if self.starts_slowly and (trial.mode == "auto" or trial.corruption):
                self._run_once(self._ranks, None, brief=False)  # Such a trial may hang, so it needs a deadline.
        return self._ranks

    def _run_once(self, ranks: "_Residents", switch_to: Path | None, brief: bool) -> Output:
        is_cold = self.starts_slowly and not ranks.orders  # The first run compiles the buckets that it uses.
        began, limit = time.monotonic(), FIRST_RUN_SECONDS if is_cold else self.run_timeout or time_limit(self._slowest)
        ranks.order(switch_to, brief)
        by_rank = ranks.receive(limit)
        if not brief:
            self._slowest = max(self._slowest or 0, time.monotonic() - began)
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
    def __init__(self, outcome: Outcome | str) -> None:
        self.outcome = outcome


class _Residents:
    """A job that a thread supervises, so that its ranks outlive the call that started them."""

    def __init__(self, make_job: Callable[[str, Mapping[str, str]], Job[Any, Results]], start: Trial) -> None:
        self.start = start
        with contextlib.ExitStack() as cleanup:
            self._folder = cleanup.enter_context(scratch_folder("orders"))
            self._job = make_job(str(self._folder), start.begin(self._folder))
            self._cleanup = cleanup.pop_all()
        self.orders = 0
        self._events: queue.SimpleQueue[tuple[int, Results] | Exception] = queue.SimpleQueue()
        self._idle = self._abandoned = False
        self._thread = threading.Thread(target=self._supervise, name="hpu_tp ranks", daemon=True)
        self._thread.start()

    def order(self, switch_to: Path | None, brief: bool) -> None:
        self._idle = False
        order, draft = Order(self.orders, str(switch_to) if switch_to else None, brief), self._folder / "draft"
        self.orders += 1
        draft.write_bytes(msgspec.json.encode(order))
        draft.rename(self._folder / f"{order.number}.order")

    def receive(self, seconds: float) -> list[Results]:
        deadline = time.monotonic() + seconds
        by_rank: dict[int, Results] = {}
        while len(by_rank) < self._job.nproc:
            try:
                event = self._events.get(timeout=max(0, deadline - time.monotonic()))
            except queue.Empty:
                raise _EndedError(describe_overdue(seconds)) from None
            if isinstance(event, Exception):
                raise event
            by_rank[event[0]] = event[1]
        self._idle = True
        return [by_rank[rank] for rank in sorted(by_rank)]

    def close(self) -> None:
        """Ranks that wait for an order get to release their devices themselves."""
        with self._cleanup:
            try:
                (self._folder / "end").touch()
                self._thread.join(_SECONDS_TO_END if self._idle else 0)
            finally:
                self._abandoned = True
                self._thread.join(_SECONDS_TO_END)

    def _supervise(self) -> None:
        def end_if_abandoned() -> None:
            if self._abandoned:
                raise _EndedError("abandoned")

        try:
            outcome = self._job.run(lambda rank, results: self._events.put((rank, results)), end_if_abandoned)
            self._events.put(_EndedError(outcome))
        except Exception as error:
            self._events.put(error)
