"""The parent of all ranks. It outlives the launcher, even a killed one, for long enough to end them and their children.

It sends the rank and the status of each that exits. A second message from the launcher, or its end, ends the job.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = 3.0
_KILL_SECONDS = 20.0


def main() -> None:
    descriptor, *command = sys.argv[1:]
    launcher = Connection(int(descriptor))
    folder, nproc, rank_variables, capture = launcher.recv()
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans become our children, even those that left the session.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        ranks = [_start(rank, folder, rank_variables, capture, command) for rank in range(nproc)]
        rank_of = {process.pid: rank for rank, process in enumerate(ranks)}
        with contextlib.suppress(ConnectionError):
            while not launcher.poll(0.02):
                for pid, status in _reap():
                    if pid in rank_of:
                        launcher.send((rank_of.pop(pid), status))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _signal_descendants([signal.SIGTERM, signal.SIGCONT], _GRACE_SECONDS)
        _signal_descendants([signal.SIGKILL], _KILL_SECONDS)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _start(rank: int, folder: Path, variables: list[str], capture: bool, command: list[str]) -> subprocess.Popen[bytes]:
    stdout, stderr = ((folder / f"{rank}.{name}").open("ab") if capture else None for name in ("stdout", "stderr"))
    return subprocess.Popen(
        [sys.executable, "-u", str(Path(__file__).with_name("rank_main.py")), str(folder), *command],
        env={**os.environ, **dict.fromkeys(variables, str(rank))},
        stdout=stdout,
        stderr=stderr,
        preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
    )


def _reap() -> list[tuple[int, int]]:
    ended = []
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended.append((child[0], os.waitstatus_to_exitcode(child[1])))
    return ended


def _signal_descendants(signals: list[signal.Signals], seconds: float) -> None:
    """Signals each descendant once, those born meanwhile too, until none is left or the time is up."""
    deadline = time.monotonic() + seconds
    signalled: set[psutil.Process] = set()
    while (living := set(psutil.Process().children(recursive=True))) and time.monotonic() < deadline:
        for process in living - signalled:
            with contextlib.suppress(psutil.Error):
                for number in signals:
                    process.send_signal(number)
        signalled |= living
        time.sleep(0.02)
        _reap()


if __name__ == "__main__":
    main()
