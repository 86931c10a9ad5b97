"""The user's own program as a workload: a Python script on N ranks, or any command."""

import shlex
import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from hpu_tp.checks.verify import workload
from hpu_tp.checks.verify.outputs import Output, parse_text, read_file
from hpu_tp.checks.verify.workload import Accept, Workload, stamp
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.launch import own_ranks
from hpu_tp.launch.ranks import Outcome, OverdueError, launch
from hpu_tp.plans.trial import Trial

DEFAULT_TOLERANCE = 1e-3


class CommandWorkload(Workload):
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
        self.tolerance = workload.allowing_for_wire(DEFAULT_TOLERANCE) if tolerance is None else tolerance
        scripts = [stamp(Path(word)) for word in command if word.endswith((".py", ".sh"))]
        self.fingerprint = repr([command, scripts, nproc, output, timeout])
        self.scope = (
            "what it prints is not compared" if output else "its standard error and the order of lines are not compared"
        )

    def run(self, trial: Trial, folder: Path, times: int, accept: Accept) -> str | None:
        env = trial.begin(folder)
        for _ in range(times):
            result = self._run_once(env)
            if isinstance(result, str):
                return result
            if not accept(result):
                break
        return None

    def _run_once(self, env: Mapping[str, str]) -> Output | str:
        before = self._output and stamp(self._output)
        start, limit = time.monotonic(), self._time_limit()

        def check_deadline() -> None:
            if time.monotonic() - start > limit:
                raise OverdueError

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
        except OverdueError:
            return workload.describe_overdue(limit)
        if not outcome.ok:
            return workload.describe_ending(outcome) if self._is_script else _describe_exit(outcome)
        self._slowest = max(self._slowest or 0, time.monotonic() - start)
        if self._output is None:
            return self._printed(outcome)
        if stamp(self._output) in (None, before):  # An earlier run's file must not pass for this one's.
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
            return workload.FIRST_RUN_SECONDS if self._is_script else self._timeout
        return workload.time_limit(self._slowest)


def _describe_exit(outcome: Outcome) -> str:
    return workload.with_last_words(f"it exited with status {outcome.statuses[0]}", outcome.stderr[0])
