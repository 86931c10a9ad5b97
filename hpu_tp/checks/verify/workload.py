"""What `verify` and `tune` need of a workload."""

from collections.abc import Callable, Mapping
from typing import Protocol

from hpu_tp.checks.verify.outputs import Output
from hpu_tp.launch.ranks import Outcome
from hpu_tp.settings import Settings

BF16_WIRE_TOLERANCE = 0.03  # Each rounding to bf16 errs by up to 2^-8, and a deep model adds up over a hundred.

Accept = Callable[[Output], bool]
"""Takes one run's output, and says whether to go on."""

_LINES_OF_STDERR = 12


class Workload(Protocol):
    name: str
    fingerprint: str
    """Changes whenever earlier runs no longer say anything about this workload."""
    tolerance: float
    """The relative error that a change of arithmetic may cause."""

    def run(self, env: Mapping[str, str], times: int, accept: Accept) -> str | None:
        """Runs `times` times with `env` added, or until `accept` declines. Returns what ended a run early, if any."""

    def reference(self) -> Output | None:
        """The same outputs by unsharded maths, if it has any."""


def describe_ending(outcome: Outcome) -> str:
    """The first line is a summary."""
    if outcome.hung:
        return f"it hung, with {outcome.diagnosis}"
    return with_last_words(outcome.diagnosis.partition("\n")[0], outcome.failed_stderr)


def with_last_words(ending: str, stderr: str) -> str:
    """The very last line, which usually names the error, joins the summary."""
    lines = stderr.strip().splitlines()[-_LINES_OF_STDERR:]
    return "\n".join([": ".join([ending, *lines[-1:]]), *(lines if len(lines) > 1 else ())])


def allowing_for_wire(tolerance: float) -> float:
    return max(tolerance, BF16_WIRE_TOLERANCE) if Settings.from_env().wire == "bf16" else tolerance
