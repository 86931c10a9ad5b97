"""What can be learnt about a rank from outside its process."""

import contextlib
import ctypes
import linecache
import os
import re
import signal
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from hpu_tp.watchdog.journal import Group, Record, Stage, read_record
from hpu_tp.watchdog.watch import END_OF_STACKS, STACK_SIGNAL

ANSWER_SECONDS = 1.0
_SIGNAL_SECONDS = 5.0
_AT_REST = (psutil.STATUS_SLEEPING, psutil.STATUS_DEAD)
_THREAD = re.compile(r"hread 0x([0-9a-f]+).*\n((?:  .*\n)*)")
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_OWN_FRAME = re.compile(
    r"/hpu_tp/(emulator/|tracing/|watchdog/|hooks|launch/rank_main)|/torch/distributed/c10d_logger|<frozen runpy>"
)
_READS_DEVICE = re.compile(r"\.(item|cpu|tolist|numpy|replay)\(|\.to\(.cpu|(synchronize|mark_step)\(")
_INSIDE_DEVICE_CALL = re.compile(r"/habana_frameworks/|/torch/_tensor(_str)?\.py|__torch_(dispatch|function)__")


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()


Frames = tuple[Frame, ...]
"""Outermost frame first."""


@dataclass
class Rank:
    rank: int
    record: Record = field(default_factory=Record)
    alive: bool = True
    stopped: bool = False
    status: int | None = None
    """Its exit status, which only its parent can know."""
    error: str = ""
    """The exception that ended its script."""
    stack: Frames = ()
    reader: Frames = ()
    """The stack of another thread that waits for the device, as vLLM's does for a step's tokens."""
    holds_gil: bool = False

    def count(self, group: Group) -> int:
        return self.record.counts.get(group, 0)

    @property
    def in_collective(self) -> bool:
        return any(entry.stage in (Stage.CALLED, Stage.WAITING) for entry in self.record.entries)

    @property
    def waits_for_device(self) -> bool:
        """A lazy wait() never blocks: the rank sticks later, where it next needs a value."""
        inside = any(_INSIDE_DEVICE_CALL.search(f"{frame.file} {frame.function}") for frame in self.stack)
        return inside or _reads_device(self.stack)


def program_frames(stack: Frames) -> Frames:
    return tuple(frame for frame in stack if not _OWN_FRAME.search(frame.file))


def _reads_device(stack: Frames) -> bool:
    callers = [frame for frame in program_frames(stack) if "/torch/" not in frame.file]
    return any(_READS_DEVICE.search(frame.source) for frame in callers[-1:])


def process_state(process: psutil.Process | None) -> str:
    with contextlib.suppress(psutil.Error):
        if process and process.is_running() and (state := process.status()) != psutil.STATUS_ZOMBIE:
            return state
    return psutil.STATUS_DEAD


def cpu_seconds(process: psutil.Process) -> float:
    """The CPU time of the process and all its descendants."""
    total = 0.0
    with contextlib.suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            total += sum(member.cpu_times()[:4])
    return total


def ask_for_stacks(folder: Path, ranks: Collection[Rank], processes: Mapping[int, psutil.Process]) -> None:
    """Asks a thread in each rank, which disturbs nothing, but cannot answer while another holds the GIL.

    The journals are read afterwards. An older one could show a collective as held back that the stack has long passed.
    """

    def owes_an_answer(rank: Rank) -> bool:
        runs = process_state(processes[rank.rank]) not in (psutil.STATUS_DEAD, psutil.STATUS_STOPPED)
        return runs and END_OF_STACKS not in _stack_file(folder, rank).read_bytes()

    for rank in ranks:
        os.truncate(_stack_file(folder, rank), 0)
        with contextlib.suppress(OSError):  # It has just died, or has many requests unread.
            pipe = os.open(folder / f"{rank.rank}.ask", os.O_WRONLY | os.O_NONBLOCK)
            with os.fdopen(pipe, "wb", buffering=0) as file:
                file.write(b"?")
    _wait_until(lambda: not any(map(owes_an_answer, ranks)), ANSWER_SECONDS)
    for rank in ranks:
        rank.holds_gil = owes_an_answer(rank)
        rank.record = read_record(folder, rank.rank)
        rank.stack, rank.reader = _read_stacks(_stack_file(folder, rank), rank)


def force_stack(folder: Path, rank: Rank, process: psutil.Process) -> None:
    """Takes the stack in a signal handler, which needs no GIL. A stopped rank runs for that moment."""
    path = folder / f"{rank.rank}.forced"
    os.truncate(path, 0)
    with contextlib.suppress(psutil.Error):
        # A stopped rank's main thread must take it before it moves on. Otherwise spare the thread in the driver.
        thread = process.pid if rank.stopped else int((folder / f"{rank.rank}.thread").read_text())
        _signal_thread(process, thread)
        if rank.stopped:
            process.send_signal(signal.SIGCONT)
        # The handler writes frame by frame, and has finished for certain once its thread sleeps again.
        writer = psutil.Process(thread)
        _wait_until(lambda: any(_read_stacks(path, rank)) and process_state(writer) in _AT_REST, _SIGNAL_SECONDS)
        if rank.stopped:
            process.send_signal(signal.SIGSTOP)
    rank.stack, rank.reader = _read_stacks(path, rank)


def _signal_thread(process: psutil.Process, thread: int) -> None:
    if tgkill := getattr(ctypes.CDLL(None), "tgkill", None):
        tgkill(process.pid, thread, STACK_SIGNAL)
    else:
        process.send_signal(STACK_SIGNAL)


def _stack_file(folder: Path, rank: Rank) -> Path:
    return folder / f"{rank.rank}.stack"


def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)


def _read_stacks(path: Path, rank: Rank) -> tuple[Frames, Frames]:
    """Of the thread that issued the latest collective (or else the main one, listed last), and of a reader."""
    text = path.read_bytes().decode("unicode_escape", errors="replace")
    threads = {
        int(ident, 16): tuple(Frame(file, int(line), name) for file, line, name in reversed(_FRAME.findall(frames)))
        for ident, frames in _THREAD.findall(text)
    }
    own = threads.get(rank.record.thread) or next(reversed(threads.values()), ())
    return own, next((stack for stack in threads.values() if stack is not own and _reads_device(stack)), ())
