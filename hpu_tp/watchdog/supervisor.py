"""Tells a hang from slowness and from idleness, by watching the ranks' journals and processes from outside.

A launcher supervises its own ranks. Beside a server, HPU_TP_WATCHDOG runs this module as a process.
"""

import contextlib
import os
import shutil
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from hpu_tp.kinds import KINDS
from hpu_tp.watchdog.diagnosis import dump, find_mismatch, unmatched
from hpu_tp.watchdog.journal import read_pulses, read_record
from hpu_tp.watchdog.ranks import Frames, Rank, ask_for_stacks, cpu_seconds, force_stack, process_state

DEFAULT_SECONDS = 600.0
START_UP_FACTOR = 3
BUSY_FACTOR = 10
LEAST_EXTENDED_SECONDS = 30.0
_BUSY_CPU_SHARE = 0.05
_PAUSE_SECONDS = 2.0
_AWAITS_A_REQUEST = {name for name, kind in KINDS.items() if kind.awaits_a_source}


class Supervisor:
    """Call `is_hung` often. With `allow_idle`, ranks that wait for no collective and no device may rest for ever."""

    def __init__(
        self, folder: Path, seconds: float, *, allow_idle: bool, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._clock = clock
        self._folder = folder
        self._seconds = seconds
        self._allow_idle = allow_idle
        self._pulses: dict[int, tuple[int, int]] = {}
        self._processes: dict[int, psutil.Process] = {}
        self._restart_clock()

    def _restart_clock(self) -> None:
        self._quiet_since = self._clock()
        self._next_look = self._quiet_since + self._seconds / 2
        self._cpu_samples: list[tuple[float, dict[int, float]]] = []
        self._last_stacks: dict[int, Frames] = {}
        self._seen_stacks: dict[int, set[Frames]] = defaultdict(set)

    def quiet_seconds(self) -> float:
        """The time since any rank last made progress."""
        pulses = read_pulses(self._folder)
        for rank in pulses.keys() - self._pulses.keys():
            with contextlib.suppress(psutil.Error):
                self._processes[rank] = psutil.Process(pulses[rank][0])
        if pulses != self._pulses:
            self._pulses = pulses
            self._restart_clock()
        return self._clock() - self._quiet_since

    def is_hung(self) -> bool:
        self.quiet_seconds()
        if self._clock() < self._next_look:
            return False
        ranks = self._look()
        now = self._clock()
        # The longer a server has been idle, the less often it is looked at.
        self._next_look = now + max(min(self._seconds / 4, _PAUSE_SECONDS), (now - self._quiet_since) / 20)
        busy = self._is_busy()
        running = [rank for rank in ranks if rank.alive]
        stacks = {rank.rank: rank.stack + rank.reader for rank in running}
        unmoved = {rank for rank, frames in stacks.items() if self._last_stacks.get(rank) == frames}
        self._last_stacks = stacks
        for rank in running:
            self._seen_stacks[rank.rank].add(rank.stack)
        # Compiled code issues its collectives unseen. If every rank's Python moves on, then none is stuck in one.
        all_move = all(len(self._seen_stacks[rank.rank]) > 1 for rank in running)
        if busy and all_move and not (find_mismatch(ranks) or any(unmatched(rank, ranks) for rank in ranks)):
            self._restart_clock()
        if busy is None or self.quiet_seconds() < self._patience(ranks, busy):
            return False
        return not self._allow_idle or _someone_waits(ranks, unmoved)

    def examine(self, statuses: Mapping[int, int | None] | None = None) -> list[Rank]:
        """Every rank, with its stack. The ranks' launcher gives their `statuses`, and so lets stopped ones be woken."""
        self.quiet_seconds()
        ranks = {rank.rank: rank for rank in self._look()}
        for rank in ranks.values():
            if rank.holds_gil or (rank.stopped and statuses):
                force_stack(self._folder, rank, self._processes[rank.rank])
        for number, status in (statuses or {}).items():
            ranks.setdefault(number, Rank(number, alive=status is None)).status = status
        return [ranks[number] for number in sorted(ranks)]

    def hangs(self, pause: Callable[[], None]) -> Iterator[str]:
        """One dump for each hang, until the ranks have ended."""
        self.quiet_seconds()
        reported = None
        while any(process_state(process) != psutil.STATUS_DEAD for process in self._processes.values()):
            if read_pulses(self._folder) != reported and self.is_hung():
                reported = self._pulses
                yield dump(f"no progress for {self.quiet_seconds():.0f} s", self.examine())
            pause()

    def _look(self) -> list[Rank]:
        ranks = []
        running = []
        for number in sorted(self._pulses):
            state = process_state(self._processes.get(number))
            rank = Rank(number, alive=state != psutil.STATUS_DEAD, stopped=state == psutil.STATUS_STOPPED)
            if (error := self._folder / f"{number}.error").exists():
                rank.error = error.read_text(encoding="utf-8")
            if rank.alive and not rank.stopped and not rank.error:
                running.append(rank)
            else:
                rank.record = read_record(self._folder, number)
            ranks.append(rank)
        ask_for_stacks(self._folder, running, self._processes)
        return ranks

    def _is_busy(self) -> bool | None:
        """Whether some rank is computing, as it is while it compiles or loads. None until there are two samples."""
        now = self._clock()
        used = {rank: cpu_seconds(process) for rank, process in self._processes.items()}
        self._cpu_samples = [*self._cpu_samples[-3:], (now, used)]
        then, before = self._cpu_samples[0]
        tick = 0.015  # CPU time is counted in hundredths of a second.
        least = max(_BUSY_CPU_SHARE * (now - then), tick)
        if now == then:
            return None
        return any(used[rank] - before.get(rank, 0) > least for rank in used)

    def _patience(self, ranks: Sequence[Rank], busy: bool) -> float:
        """How long these ranks may go without progress. CPU use only extends that, since a stuck rank may spin."""
        if any(rank.stopped for rank in ranks) or (_are_comparable(ranks) and find_mismatch(ranks)):
            return self._seconds
        seconds = self._seconds
        if not ranks or any(rank.alive and not rank.record.entries for rank in ranks):
            seconds = max(START_UP_FACTOR * seconds, LEAST_EXTENDED_SECONDS)
        return max(BUSY_FACTOR * seconds, LEAST_EXTENDED_SECONDS) if busy else seconds


def _are_comparable(ranks: Sequence[Rank]) -> bool:
    """Ranks that captured different graphs have different journals even when their devices agree."""
    return len({rank.record.captures for rank in ranks}) == 1


def _someone_waits(ranks: Sequence[Rank], unmoved: set[int]) -> bool:
    """Whether a job that makes no progress is stuck rather than idle."""
    if any(rank.stopped for rank in ranks):
        return True
    waiting = [
        rank
        for rank in ranks
        if rank.alive
        and (
            rank.in_collective
            or (_are_comparable(ranks) and unmatched(rank, ranks))
            or (rank.rank in unmoved and (rank.waits_for_device or rank.reader or rank.holds_gil))
        )
    ]
    a_leader_is_free = len(waiting) < len(ranks) and all(rank.alive for rank in ranks)
    return not all(
        (a_leader_is_free and _awaits_a_request(rank, ranks)) or _follows_another_host(rank, ranks) for rank in waiting
    )


def _awaits_a_request(rank: Rank, ranks: Sequence[Rank]) -> bool:
    """Many servers park their followers in a broadcast or a receive until the leader has work."""
    open_entries = [entry for entry, _ in unmatched(rank, ranks)]
    open_entries += [entry for entry in rank.record.entries[-1:] if not entry.number]
    return bool(open_entries) and open_entries[0].kind in _AWAITS_A_REQUEST


def _follows_another_host(rank: Rank, ranks: Sequence[Rank]) -> bool:
    """Whether it is parked for a group's first rank that cannot be seen from here, and so may be idle."""
    here = {peer.rank for peer in ranks}
    last = rank.record.entries[-1:]
    return any(entry.kind in _AWAITS_A_REQUEST and entry.group.members[0] not in here for entry in last)


def _watch_server(folder: Path, seconds: float, owns_folder: bool) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        # A launcher that owns the folder may end the job at any time, and each of its ranks starts a supervisor.
        with contextlib.suppress(FileNotFoundError, FileExistsError):
            with (folder / "supervisor.pid").open("x") as claim:
                claim.write(str(os.getpid()))
            for text in Supervisor(folder, seconds, allow_idle=True).hangs(lambda: time.sleep(min(seconds / 10, 0.5))):
                print(f"hpu_tp watchdog: {text}", file=sys.stderr, flush=True)
    finally:
        if owns_folder:
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _watch_server(Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3] == "True")
