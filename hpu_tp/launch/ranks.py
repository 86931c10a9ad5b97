"""Runs a script on several ranks of this machine, as torchrun does, and supervises them from outside."""

import contextlib
import math
import multiprocessing
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hpu_tp import emulator
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.launch.rank_main import ANY_COMMAND, RANK_VARIABLE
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


class Deadline:
    """Ranks that are still up when it passes count as hung, however busy they are."""

    def __init__(self, seconds: float = math.inf) -> None:
        self.restart(seconds)

    def restart(self, seconds: float) -> None:
        self.seconds, self.end = seconds, time.monotonic() + seconds


@dataclass(frozen=True)
class Outcome:
    statuses: tuple[int | None, ...]
    """Each rank's exit status: negative for a signal, None if the launcher had to end it."""
    hung: bool = False
    diagnosis: str = ""
    stdout: tuple[str, ...] = ()
    stderr: tuple[str, ...] = ()
    errors: tuple[str, ...] = ()
    """What each rank raised, if anything."""

    @property
    def ok(self) -> bool:
        return all(status == 0 for status in self.statuses)

    @property
    def failed_stderr(self) -> str:
        """That of the first rank that failed. It needs `capture`."""
        return next((text for text, status in zip(self.stderr, self.statuses, strict=True) if status), "")


@dataclass(frozen=True)
class Ranks:
    """`command` is `[SCRIPT, *ARGS]`, `["-m", MODULE, *ARGS]` or `[ANY_COMMAND, PROGRAM, *ARGS]`.

    `env` is added to this environment. `timeout` is the seconds without progress that count as a hang. With none, or
    with `allow_idle`, ranks that wait for nothing may idle.
    """

    command: Sequence[str]
    nproc: int
    emulate: bool
    env: Mapping[str, str] = field(default_factory=dict)
    timeout: float | None = None
    allow_idle: bool = False
    capture: bool = False
    own_ranks: bool = False
    """For one process that starts ranks of its own, and so must get none of torchrun's variables."""

    def run(self, deadline: Deadline | None = None) -> Outcome:
        """Raises InputError for bad arguments or settings, and when a rank raises one. Leaves no process behind."""
        [outcome] = self.watch(deadline or Deadline(), pause_if=lambda: False)
        assert outcome is not None
        return outcome

    def watch(self, deadline: Deadline, pause_if: Callable[[], bool]) -> Generator[Outcome | None, None, None]:
        """As `run`, but yields None whenever `pause_if` holds, and the ranks run on. Closing it ends them."""
        variables = {**os.environ, **self.env}
        _check(self.command, self.nproc, self.timeout)
        Settings.from_env(variables)
        if self.emulate:
            variables = emulator.environment(variables)
        with scratch_folder("ranks") as folder, contextlib.closing(_Rendezvous()) as rendezvous:
            if not self.own_ranks:
                variables = _rank_environment(variables, self.nproc, rendezvous.port)

            def attend() -> bool:
                rendezvous.serve_if_called()
                return pause_if() or time.monotonic() > deadline.end

            with contextlib.closing(_Keeper(self, variables, folder)) as keeper:
                while not (ending := supervise(keeper, folder, self.timeout, attend, self.allow_idle)) and pause_if():
                    yield None
            hung, diagnosis = ending or (True, f"no answer within {round(deadline.seconds, 1):g} s")
            stdout, stderr, errors = (
                tuple(_read(folder / f"{rank}.{kind}") for rank in range(self.nproc))
                for kind in ("stdout", "stderr", "error")
            )
        yield Outcome(tuple(keeper.statuses), hung, diagnosis, stdout, stderr, errors)


def supervise(
    ranks: "_Keeper", folder: Path, timeout: float | None, stop_if: Callable[[], bool], allow_idle: bool = False
) -> tuple[bool, str] | None:
    """Watches until the ranks finish, one dies or they hang. Returns whether they hung, and the diagnosis, if any.

    It returns None as soon as `stop_if` holds while ranks are up.
    """
    supervisor = Supervisor(folder, timeout or DEFAULT_SECONDS, allow_idle=allow_idle or timeout is None)
    hung = False
    while None in ranks.statuses and not (hung or any(ranks.statuses) or any(folder.glob("*.error"))):
        ranks.poll(_POLL_SECONDS)
        _raise_refusal(folder)
        if None in ranks.statuses and stop_if():
            return None
        hung = None in ranks.statuses and supervisor.is_hung()
    diagnosis = _explain(ranks, supervisor, hung) if set(ranks.statuses) != {0} else ""
    _raise_refusal(folder)
    return hung, diagnosis


def _raise_refusal(folder: Path) -> None:
    for refusal in sorted(folder.glob("*.refusal")):
        raise InputError(_read(refusal))


def _explain(ranks: "_Keeper", supervisor: Supervisor, hung: bool) -> str:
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
    if list(command) in ([], ["-m"], [ANY_COMMAND]):
        raise InputError("nothing to run: give a Python script")
    script = command[0]
    if script not in ("-m", ANY_COMMAND) and not (os.path.isfile(script) and os.access(script, os.R_OK)):  # noqa: PTH113
        raise InputError(f"cannot read the script {script!r}: give the path of a Python file")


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
        "GLOO_SOCKET_IFNAME": "lo",
    }


def _read(path: Path) -> str:
    if not path.exists():
        return ""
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


class _Keeper:
    """The launcher's end of `keeper`."""

    def __init__(self, ranks: Ranks, env: Mapping[str, str], folder: Path) -> None:
        self.statuses: list[int | None] = [None] * ranks.nproc
        self._pipe, theirs = multiprocessing.Pipe()
        rank_variables = [RANK_VARIABLE] if ranks.own_ranks else [RANK_VARIABLE, "RANK", "LOCAL_RANK", "ROLE_RANK"]
        self._pipe.send((folder, ranks.nproc, rank_variables, ranks.capture))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, Path(__file__).with_name("keeper.py"), str(theirs.fileno()), *ranks.command],
                env=env,
                pass_fds=[theirs.fileno(), *leases],  # Our folders must outlast the ranks that write to them.
                start_new_session=True,  # Whatever kills our process group must spare the one that cleans up.
            )

    def poll(self, seconds: float) -> None:
        """Collects exit statuses for up to `seconds`, or until all ranks have ended."""
        deadline = time.monotonic() + seconds
        while None in self.statuses and self._pipe.poll(deadline - time.monotonic()):
            try:
                rank, status = self._pipe.recv()
            except (EOFError, ConnectionError):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                raise HpuTpError("the process that holds the ranks ended unexpectedly, and the ranks with it") from None
            self.statuses[rank] = status

    def close(self) -> None:
        with self._pipe:
            with contextlib.suppress(ConnectionError):
                self._pipe.send("end")
            self._process.wait(_KEEPER_SECONDS)
