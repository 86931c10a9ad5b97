"""Runs a script on several ranks of this machine, as torchrun does, and supervises them from outside."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Protocol

from hpu_tp import emulator
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.launch.scratch import leases, scratch_folder
from hpu_tp.settings import Settings
from hpu_tp.watchdog.diagnosis import dump
from hpu_tp.watchdog.supervisor import DEFAULT_SECONDS, Supervisor

MAX_RANKS = 64
_LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.05
_SETTLING_SECONDS = 1.0
_LONGEST_SETTLING_SECONDS = 10.0
_KEEPER_SECONDS = 60.0


class OverdueError(Exception):
    """For an `on_poll` that keeps a deadline, to end the ranks with."""


@dataclass(frozen=True)
class Outcome:
    statuses: tuple[int | None, ...]
    """Each rank's exit status: negative for a signal, None if the launcher had to end it."""
    hung: bool = False
    diagnosis: str = ""
    stdout: tuple[str, ...] = ()
    stderr: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return all(status == 0 for status in self.statuses)

    @property
    def failed_stderr(self) -> str:
        """That of the first rank that failed. It needs `capture`."""
        return next((text for text, status in zip(self.stderr, self.statuses, strict=True) if status), "")


def launch(
    command: Sequence[str],
    *,
    nproc: int,
    emulate: bool,
    env: Mapping[str, str] = MappingProxyType({}),
    timeout: float | None = None,
    allow_idle: bool = False,
    capture: bool = False,
    on_poll: Callable[[], None] | None = None,
) -> Outcome:
    """Runs `[SCRIPT, *ARGS]` or `["-m", MODULE, *ARGS]` on `nproc` ranks, with `env` added to this environment.

    `timeout` is the seconds without progress that count as a hang. With none, or with `allow_idle`, ranks that wait
    for nothing may idle.
    Raises InputError for bad arguments or settings, and when a rank raises one. Leaves no process behind.
    """
    variables = {**os.environ, **env}
    _check(command, nproc, timeout)
    Settings.from_env(variables)
    with scratch_folder("ranks") as folder, contextlib.closing(_Rendezvous()) as rendezvous:
        variables = _rank_environment(emulator.environment(variables) if emulate else variables, nproc, rendezvous.port)

        def attend() -> None:
            rendezvous.serve_if_called()
            if on_poll:
                on_poll()

        with contextlib.closing(_Ranks(command, nproc, variables, folder, capture)) as ranks:
            hung, diagnosis = supervise(ranks, folder, timeout, attend, allow_idle)
        stdout, stderr = (
            tuple(_read(folder / f"{rank}.{stream}") for rank in range(nproc) if capture)
            for stream in ("stdout", "stderr")
        )
        return Outcome(tuple(ranks.statuses), hung, diagnosis, stdout, stderr)


class RankProcesses(Protocol):
    statuses: list[int | None]

    def poll(self, seconds: float) -> None:
        """Collects exit statuses for up to `seconds`, or until all ranks have ended."""


def supervise(
    ranks: RankProcesses, folder: Path, timeout: float | None, on_poll: Callable[[], None], allow_idle: bool = False
) -> tuple[bool, str]:
    """Watches until the ranks finish, one dies or they hang. Returns whether they hung, and the diagnosis, if any."""
    supervisor = Supervisor(folder, timeout or DEFAULT_SECONDS, allow_idle=allow_idle or timeout is None)
    hung = False
    while None in ranks.statuses and not (hung or any(ranks.statuses) or any(folder.glob("*.error"))):
        ranks.poll(_POLL_SECONDS)
        _raise_refusal(folder)
        on_poll()
        hung = None in ranks.statuses and supervisor.is_hung()
    diagnosis = _explain(ranks, supervisor, hung) if set(ranks.statuses) != {0} else ""
    _raise_refusal(folder)
    return hung, diagnosis


def _raise_refusal(folder: Path) -> None:
    for refusal in sorted(folder.glob("*.refusal")):
        raise InputError(_read(refusal))


def _explain(ranks: RankProcesses, supervisor: Supervisor, hung: bool) -> str:
    if hung:
        event = f"no progress for {supervisor.quiet_seconds():.0f} s"
    else:
        event = "a rank died"
        # The others get to the collective that they cannot finish, and the dying one gets to run its exit handlers.
        start = time.monotonic()
        while None in ranks.statuses and (waited := time.monotonic() - start) < _LONGEST_SETTLING_SECONDS:
            if any(ranks.statuses) and min(waited, supervisor.quiet_seconds()) > _SETTLING_SECONDS:
                break
            ranks.poll(_POLL_SECONDS)
    return dump(event, supervisor.examine(dict(enumerate(ranks.statuses))))


def _check(command: Sequence[str], nproc: int, timeout: float | None) -> None:
    if not 1 <= nproc <= MAX_RANKS:
        raise InputError(f"cannot start {nproc} ranks: use a number from 1 to {MAX_RANKS}")
    if timeout is not None and not timeout > 0:
        raise InputError(f"a timeout of {timeout:g} is not valid: use a number of seconds above 0")
    if list(command) in ([], ["-m"]):
        raise InputError("nothing to run: give a Python script")
    if command[0] != "-m" and not (os.path.isfile(command[0]) and os.access(command[0], os.R_OK)):  # noqa: PTH113
        raise InputError(f"cannot read the script {command[0]!r}: give the path of a Python file")


def _rank_environment(base: Mapping[str, str], nproc: int, port: int) -> dict[str, str]:
    return {
        **({"OMP_NUM_THREADS": "1"} if nproc > 1 else {}),
        **base,
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(nproc)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")


class _Rendezvous:
    """The ranks' store, on a socket that is ours from the start: left to itself, TCPStore binds every interface."""

    def __init__(self) -> None:
        self._listener = socket.create_server((_LOOPBACK, 0), backlog=4 * MAX_RANKS)
        self.port: int = self._listener.getsockname()[1]
        self._store: object = None

    def serve_if_called(self) -> None:
        """Loads torch only once a rank connects, so that a script that fails early fails quickly."""
        if self._store is None and select.select([self._listener], [], [], 0)[0]:
            from torch.distributed import TCPStore

            self._store = TCPStore(
                _LOOPBACK, self.port, is_master=True, wait_for_workers=False, master_listen_fd=self._listener.detach()
            )

    def close(self) -> None:
        self._store = None
        self._listener.close()


class _Ranks:
    """The launcher's end of `keeper`."""

    def __init__(self, command: Sequence[str], nproc: int, env: Mapping[str, str], folder: Path, capture: bool) -> None:
        self.statuses: list[int | None] = [None] * nproc
        self._socket, theirs = socket.socketpair()
        self._unread = b""
        keeper = Path(__file__).with_name("keeper.py")
        with theirs:
            self._keeper = subprocess.Popen(
                [sys.executable, keeper, str(theirs.fileno()), folder, str(nproc), str(capture), *command],
                env=env,
                pass_fds=[theirs.fileno(), *leases],  # Our folders must outlast the ranks that write to them.
                start_new_session=True,  # Whatever kills our process group must spare the one that cleans up.
            )

    def poll(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while None in self.statuses and select.select([self._socket], [], [], max(0, deadline - time.monotonic()))[0]:
            if not (received := self._socket.recv(4096)):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._keeper.pid, signal.SIGKILL)
                raise HpuTpError("the process that holds the ranks ended unexpectedly, and the ranks with it")
            *lines, self._unread = (self._unread + received).split(b"\n")
            for line in lines:
                rank, status = map(int, line.split())
                self.statuses[rank] = status

    def close(self) -> None:
        with self._socket:
            with contextlib.suppress(ConnectionError):
                self._socket.sendall(b".")
            self._keeper.wait(_KEEPER_SECONDS)
