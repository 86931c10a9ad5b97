"""Processes that run functions for this one, forked from a template that has imported vLLM.

The import takes far longer than starting an engine does. Only this process and its own children share the pickles.

multiprocessing's fork server is no shorter way. A second one, for the other bridge mode, takes private patches. It
gives each child this process's sys.path in place of the launcher's. And it kills no child when this process dies.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing import Pipe, reduction, resource_tracker
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from hpu_tp.errors import HpuTpError

_SECONDS = 900
_LOG_TAIL = 12_000


class ForkFailedError(HpuTpError):
    """The message is the end of the process's log, and then its traceback."""


class _Remote:
    def __init__(self, connection: Connection, log: Path) -> None:
        self.connection, self._log = connection, log

    @property
    def log(self) -> str:
        """All that the process and its children have printed."""
        return self._log.read_text(errors="replace")

    def send(self, function: Callable[..., Any], *args: Any) -> None:
        import cloudpickle

        with contextlib.suppress(OSError):  # `receive` reports a dead process, with its log.
            self.connection.send_bytes(cloudpickle.dumps((function, args)))

    def receive(self) -> Any:
        try:
            if not self.connection.poll(_SECONDS):
                raise EOFError(f"no answer in {_SECONDS} s")
            succeeded, result = pickle.loads(self.connection.recv_bytes())
        except (EOFError, OSError) as error:
            succeeded, result = False, f"The process is gone: {error!r}"
        if not succeeded:
            raise ForkFailedError(f"{self.log[-_LOG_TAIL:]}\n{result}")
        return result

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        self.send(function, *args)
        return self.receive()


class Template(_Remote):
    """`launcher` runs a command in vLLM's environment. Everything ends with this process, however that ends."""

    def __init__(self, launcher: Sequence[str], env: Mapping[str, str], log: Path, preload: Callable[[], None]) -> None:
        ours, theirs = Pipe()
        super().__init__(ours, log)
        with theirs, log.open("ab") as output:
            self._process = subprocess.Popen(
                [*launcher, "python", "-uc", f"from {__name__} import _main; _main({theirs.fileno()})"],
                env=env,
                cwd=log.parent,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._forks = 0
        self._preloading = True
        self._failure: ForkFailedError | None = None
        self.send(preload)

    def fork(self, env: Mapping[str, str]) -> "Fork":
        if self._preloading:
            self._preloading = False
            try:
                self.receive()
            except ForkFailedError as error:
                self._failure = error
        if self._failure:
            raise self._failure
        self._forks += 1
        log = self._log.with_suffix(f".{self._forks}.log")
        ours, theirs = Pipe()
        with theirs:
            self.send(_fork, dict(env), log)
            reduction.send_handle(self.connection, theirs.fileno(), self._process.pid)
        return Fork(ours, log, self, self.receive())

    def close(self) -> None:
        self.connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if self._preloading else 60)
        self._process.kill()
        self._process.wait(60)


class Fork(_Remote):
    def __init__(self, connection: Connection, log: Path, template: Template, pid: int) -> None:
        super().__init__(connection, log)
        self._template, self._pid = template, pid

    def pause(self) -> None:
        """Stops it and its children until the next call, since gloo's threads keep waking in an idle process."""
        self._signal(signal.SIGSTOP)

    def send(self, function: Callable[..., Any], *args: Any) -> None:
        self._signal(signal.SIGCONT)
        super().send(function, *args)

    def _signal(self, number: int) -> None:
        if not self.connection.closed:  # Until then the template does not reap it, so the id is still its own.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._pid, number)

    def close(self) -> None:
        """Ends it and its children."""
        if not self.connection.closed:
            self.connection.close()
            self._template.call(_kill, self._pid)


def call_all(forks: Sequence[Fork], function: Callable[..., Any], *args: Any) -> list[Any]:
    """At the same time, and without waiting for the peers of one that fails."""
    for fork in forks:
        fork.send(function, *args)
    results: dict[Fork, Any] = {}
    while waiting := {fork.connection: fork for fork in forks if fork not in results}:
        if not (ready := wait(list(waiting), _SECONDS)):
            raise ForkFailedError(f"{forks[0].log[-_LOG_TAIL:]}\nno answer in {_SECONDS} s")
        results |= {fork: fork.receive() for connection, fork in waiting.items() if connection in ready}
    return [results[fork] for fork in forks]


# The rest runs in the template.
_children: set[int] = set()
_parent: Connection


def _main(descriptor: int) -> None:
    global _parent
    _parent = Connection(descriptor)
    os.set_inheritable(descriptor, False)
    resource_tracker.ensure_running()  # It outlives the engines that are killed, and frees their shared memory.
    try:
        _serve(_parent)
    finally:
        for pid in list(_children):
            _kill(pid)
        os._exit(0)


def _serve(connection: Connection) -> None:
    with contextlib.suppress(EOFError, OSError):
        while request := connection.recv_bytes():
            try:
                function, args = pickle.loads(request)
                answer = pickle.dumps((True, function(*args)))
            except BaseException:
                answer = pickle.dumps((False, traceback.format_exc()))
            connection.send_bytes(answer)


def _fork(env: Mapping[str, str], log: Path) -> int:
    with Connection(reduction.recv_handle(_parent)) as connection, log.open("ab") as output:
        if pid := os.fork():
            os.setpgid(pid, pid)  # So that an engine's workers end with it.
            _children.add(pid)
            return pid
        try:
            _parent.close()
            os.environ.update(env)
            for stream in (sys.stdout, sys.stderr):
                os.dup2(output.fileno(), stream.fileno())
            _serve(connection)
        finally:
            os._exit(0)


def _kill(pid: int) -> None:
    _children.remove(pid)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
