"""Records a function on a rank, and explains the ranks' recordings in the test."""

import inspect
import io
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console

import hpu_tp
from hpu_tp import bridge
from hpu_tp.analysis.events import Trace
from hpu_tp.analysis.explain import explain
from hpu_tp.reports import analysis_terminal
from hpu_tp.settings import Settings

COUNTING = {"PT_HPU_ENABLE_CACHE_METRICS": "1"}
EXAMPLES = Path(__file__).parents[1] / "examples"
SAVED_TRACE = Path(__file__).parent / "analysis" / "traces" / "version-1"


class Recorded(NamedTuple):
    """`launches` is the emulator's own count."""

    result: Any
    trace: Trace
    launches: int


def recorded(function, *args):
    before = bridge.launches()
    with hpu_tp.analyze(nothing_pending=True) as analysis:
        result = function(*args)
        bridge.synchronize()
    return Recorded(result, analysis.trace, bridge.launches() - before)


def explained(recordings):
    return explain([recording.trace for recording in recordings], Settings().isolate_bytes)


def report_of(recordings):
    return explained(recordings).report


def line_of(function, text):
    """The number of the first line of `function` that holds `text`."""
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


def printed(report):
    """As in a pipe."""
    console = Console(file=io.StringIO(), width=80)
    analysis_terminal.show(report, console)
    return console.file.getvalue()
