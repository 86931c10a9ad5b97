"""What `verify` and `tune` need of a workload."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

from hpu_tp.checks.verify.compare import closeness
from hpu_tp.checks.verify.outputs import Output
from hpu_tp.launch.ranks import Outcome
from hpu_tp.plans.trial import Trial
from hpu_tp.settings import Settings

BF16_WIRE_TOLERANCE = 0.03  # Each rounding to bf16 errs by up to 2^-8, and a deep model adds up over a hundred.
FIRST_RUN_SECONDS = 4 * 3600.0

Accept = Callable[[Output], bool]
"""Takes one run's output, and says whether to go on."""

_LINES_OF_STDERR = 12
_SLOWDOWN_ALLOWED = 3
_SECONDS_TO_SPARE = 60.0


class Workload(ABC):
    name: str
    fingerprint: str
    """Changes whenever earlier runs no longer say anything about this workload."""
    tolerance: float
    """The error that a change of arithmetic may cause."""
    scope = ""
    """Which of the program's outputs are compared, if not all."""
    starts_slowly = False
    """Whether to avoid a start in mode off for the baseline."""

    @abstractmethod
    def run(self, trial: Trial, folder: Path, times: int, accept: Accept) -> str | None:
        """Runs `times` times, or until `accept` declines. Returns what ended a run early, if anything.

        The ranks report to `folder`, which is empty.
        """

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


def time_limit(slowest: float | None) -> float:
    """For one run, given the slowest so far."""
    return FIRST_RUN_SECONDS if slowest is None else _SLOWDOWN_ALLOWED * slowest + _SECONDS_TO_SPARE


def describe_ending(outcome: Outcome) -> str:
    """The first line is a summary."""
    if outcome.hung:
        return f"it hung, with {outcome.diagnosis}"
    return with_last_words(outcome.diagnosis.partition("\n")[0], outcome.failed_stderr)


def describe_overdue(seconds: float) -> str:
    return f"it hung: the run had not ended after {seconds:.0f} s"


def with_last_words(ending: str, stderr: str) -> str:
    """The very last line, which usually names the error, joins the summary."""
    lines = stderr.strip().splitlines()[-_LINES_OF_STDERR:]
    return "\n".join([": ".join([ending, *lines[-1:]]), *(lines if len(lines) > 1 else ())])


def allowing_for_wire(tolerance: float) -> float:
    return max(tolerance, BF16_WIRE_TOLERANCE) if Settings.from_env().wire == "bf16" else tolerance


def stamp(path: Path) -> tuple[int, int, int] | None:
    """Changes when the file does."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size
