"""The user's own program as a workload: a Python script on N ranks, or any command."""

import shlex
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from hpu_tp.checks.verify import workload
from hpu_tp.checks.verify.outputs import Output, parse_text, read_file
from hpu_tp.errors import InputError
from hpu_tp.launch.rank_main import ANY_COMMAND
from hpu_tp.launch.ranks import Deadline, Outcome, Ranks
from hpu_tp.plans.trial import Trial

DEFAULT_TOLERANCE = 1e-3


class CommandWorkload(workload.Workload):
    """`timeout` is the time without progress for a script, and the time of a whole run for any other command."""

    def __init__(
        self,
        command: list[str],
        nproc: int,
        emulate: bool,
        output: Path | None,
        timeout: float | None,
        tolerance: float | None,
    ) -> None:
        if command[0].endswith(".py"):
            self._ranks = Ranks(command, nproc, emulate, timeout=timeout, capture=True)
            self._fixed_limit = timeout and workload.FIRST_RUN_SECONDS
        elif shutil.which(command[0]):
            self._ranks = Ranks([ANY_COMMAND, *command], 1, emulate, capture=True, own_ranks=True)
            self._fixed_limit = timeout
        else:
            raise InputError(f"cannot find the command {command[0]!r}: after --, give a program or a Python script")
        self._output = output
        self.name = shlex.join(workload.without_secrets(command))
        self.tolerance = tolerance or workload.allowing_for_wire(DEFAULT_TOLERANCE)
        scripts = [workload.stamp(Path(word)) for word in command if word.endswith((".py", ".sh"))]
        self.fingerprint = repr([command, scripts, nproc, output, timeout])
        self.scope = (
            "what it prints is not compared" if output else "its standard error and the order of lines are not compared"
        )

    def run(self, trial: Trial, folder: Path, tell: Callable[[str], None]) -> Output | str:
        before, began = self._output and workload.stamp(self._output), time.monotonic()
        outcome = replace(self._ranks, env=trial.begin(folder)).run(Deadline(self._fixed_limit or self.time_limit))
        if not outcome.ok:
            summary = f"it exited with status {outcome.statuses[0]}" if self._ranks.own_ranks else ""
            return workload.describe_ending(outcome, summary)
        self.slowest = max(self.slowest or 0, time.monotonic() - began)
        if self._output is None:
            return _printed(outcome)
        if workload.stamp(self._output) in (None, before):  # An earlier run's file must not pass for this one's.
            return f"it did not write {self._output}"
        return read_file(self._output)


def _printed(outcome: Outcome) -> Output:
    if len(outcome.stdout) == 1:
        return parse_text(outcome.stdout[0], ordered=False)
    return {
        f"{rank} {key}": part._replace(name=f"{part.name} of rank {rank}")
        for rank, text in enumerate(outcome.stdout)
        for key, part in parse_text(text, ordered=False).items()
    }
