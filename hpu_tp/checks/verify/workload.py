"""What `verify` and `tune` need of a workload."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from hpu_tp.checks.verify.compare import closeness
from hpu_tp.checks.verify.outputs import Output
from hpu_tp.launch.ranks import Outcome
from hpu_tp.plans.trial import Trial
from hpu_tp.settings import Settings

BF16_WIRE_TOLERANCE = 0.03  # Each rounding to bf16 errs by up to 2^-8, and a deep model adds up over a hundred.
FIRST_RUN_SECONDS = 4 * 3600.0
_LINES_OF_STDERR = 12
_SLOWDOWN_ALLOWED = 3
_SECONDS_TO_SPARE = 60.0


class Check(Struct, frozen=True):
    """`ok` is None for one that was skipped."""

    name: str
    ok: bool | None
    detail: str
    seconds: float = 0


class Workload(ABC):
    name: str
    fingerprint: str
    """Changes whenever earlier runs no longer say anything about this workload."""
    tolerance: float
    """The error that a change of arithmetic may cause."""
    scope = ""
    """Which of the program's outputs are compared, if not all."""
    starts_slowly = False
    """Whether to avoid a start in mode off for the baseline, and to discard the first run after a start."""
    has_collectives = True
    own_checks: Sequence[Check] = ()
    """What the last whole run found out about itself, with no other run to compare with."""
    slowest: float | None = None
    """The seconds that the slowest whole run so far has taken."""

    @abstractmethod
    def run(self, trial: Trial, folder: Path, tell: Callable[[str], None]) -> Output | str:
        """One run's output, or what ended it early. `tell` hears how far it has come.

        The ranks report to `folder`, which stays the same for the runs of one trial.
        """

    @property
    def time_limit(self) -> float:
        return FIRST_RUN_SECONDS if self.slowest is None else _SLOWDOWN_ALLOWED * self.slowest + _SECONDS_TO_SPARE

    def reference(self) -> Output | None:
        """The same outputs by unsharded maths, if it has any."""
        return None

    def closeness(self, expected: Output, actual: Output) -> tuple[bool, str]:
        """Whether the two differ by no more than rounding, and the figures that say so."""
        return closeness(expected, actual, self.tolerance)

    def recover(self, is_sound: Callable[[], bool]) -> None:  # noqa: B027
        """After a wrong result, which may have spoilt ranks that are still up. `is_sound` runs the baseline."""

    def close(self) -> None:  # noqa: B027
        """Ends any ranks that are still up."""


def describe_ending(outcome: Outcome, summary: str = "") -> str:
    """The first line is a summary, which ends in the rank's very last line, since that usually names the error."""
    if outcome.hung:
        return f"it hung, with {outcome.diagnosis}"
    lines = outcome.failed_stderr.strip().splitlines()[-_LINES_OF_STDERR:]
    first = ": ".join([summary or outcome.diagnosis.partition("\n")[0], *lines[-1:]])
    return "\n".join([first, *(lines if len(lines) > 1 else ())])


def without_secrets(words: Sequence[str]) -> Iterator[str]:
    """A workload's name goes into plans and reports."""
    hidden = False
    for word in words:
        if re.search(r"--(api[-_]key|hf[-_]token)", word):  # Also within a word, as after `bash -c`.
            hidden = True
        elif word.startswith("-"):
            hidden = False
        if not hidden:
            yield word


def allowing_for_wire(tolerance: float) -> float:
    return max(tolerance, BF16_WIRE_TOLERANCE) if Settings.from_env().wire == "bf16" else tolerance


def stamp(path: Path) -> tuple[int, int, int] | None:
    """Changes when the file does."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size
