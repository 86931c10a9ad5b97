"""The user's own program as a workload: a Python script on N ranks, or any command."""

import shlex
import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from hpu_tp.checks.verify.outputs import Output, parse_text, read_file
from hpu_tp.checks.verify.workload import Accept, allowing_for_wire, describe_ending, with_last_words
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.launch import own_ranks
from hpu_tp.launch.ranks import Outcome, launch

DEFAULT_TOLERANCE = 1e-3
_FIRST_RUN_SECONDS = 4 * 3600.0
_SLOWDOWN_ALLOWED = 3
_SECONDS_TO_SPARE = 60.0


class _OverdueError(Exception):
    pass


class CommandWorkload:
    """`timeout` is the time without progress for a script, and the time of a whole run for any other command."""

    def __init__(
        self,
        command: Sequence[str],
        *,
        nproc: int,
        emulate: bool,
        output: Path | None = None,
        timeout: float | None = None,
        tolerance: float | None = None,
    ) -> None:
        self._is_script = command[0].endswith(".py")
        if not self._is_script and not shutil.which(command[0]):
            raise InputError(f"cannot find the command {command[0]!r}: after --, give a program or a Python script")
        self._command, self._nproc, self._emulate = list(command), nproc, emulate
        self._output, self._timeout = output, timeout
        self._slowest: float | None = None
        self.name = shlex.join(command)
        self.tolerance = allowing_for_wire(DEFAULT_TOLERANCE) if tolerance is None else tolerance
        scripts = [_stamp(Path(word)) for word in command if word.endswith((".py", ".sh"))]
        self.fingerprint = repr([command, scripts, nproc, output, timeout])

    def reference(self) -> None:
        return None

    def run(self, env: Mapping[str, str], times: int, accept: Accept) -> str | None:
        for _ in range(times):
            result = self._run_once(env)
            if isinstance(result, str):
                return result
            if not accept(result):
                break
        return None

    def _run_once(self, env: Mapping[str, str]) -> Output | str:
        before = self._output and _stamp(self._output)
        start, limit = time.monotonic(), self._time_limit()

        def check_deadline() -> None:
            if time.monotonic() - start > limit:
                raise _OverdueError

        wrapped = ["-m", own_ranks.__name__, *self._command]
        try:
            outcome = launch(
                self._command if self._is_script else wrapped,
                nproc=self._nproc if self._is_script else 1,
                emulate=self._emulate,
                env={**env, **own_ranks.saved_variables()},
                timeout=self._timeout if self._is_script else None,
                capture=True,
                on_poll=check_deadline,
            )
        except _OverdueError:
            return f"it hung: the run had not ended after {limit:.0f} s"
        if not outcome.ok:
            return describe_ending(outcome) if self._is_script else _describe_exit(outcome)
        self._slowest = max(self._slowest or 0, time.monotonic() - start)
        if self._output is None:
            return self._printed(outcome)
        if _stamp(self._output) in (None, before):  # An earlier run's file must not pass for this one's.
            return f"it did not write {self._output}"
        try:
            return read_file(self._output)
        except InputError:
            raise
        except HpuTpError as error:
            return str(error)

    def _printed(self, outcome: Outcome) -> Output:
        if len(outcome.stdout) == 1:
            return parse_text(outcome.stdout[0], ordered=False)
        return {
            f"{rank} {key}": part._replace(name=f"{part.name} of rank {rank}")
            for rank, text in enumerate(outcome.stdout)
            for key, part in parse_text(text, ordered=False).items()
        }

    def _time_limit(self) -> float:
        if self._timeout is not None:
            return _FIRST_RUN_SECONDS if self._is_script else self._timeout
        return _FIRST_RUN_SECONDS if self._slowest is None else _SLOWDOWN_ALLOWED * self._slowest + _SECONDS_TO_SPARE


def _describe_exit(outcome: Outcome) -> str:
    return with_last_words(f"it exited with status {outcome.statuses[0]}", outcome.stderr[0])


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size
