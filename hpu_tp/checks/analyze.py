"""Records a script, or reads a saved trace, and explains it."""

import codecs
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hpu_tp import bridge
from hpu_tp.analysis import events as ev
from hpu_tp.analysis import trace_file
from hpu_tp.analysis.explain import explain
from hpu_tp.analysis.report import Report
from hpu_tp.errors import InputError
from hpu_tp.launch.ranks import Outcome, Ranks
from hpu_tp.launch.scratch import scratch_folder

# The emulator compiles nothing, so a quiet spell there is a hang much sooner than on a Gaudi.
EMULATED_TIMEOUT_SECONDS = 15.0
_CAUSES_OF_HANGS = {"dropped-collective", "unflushed-collective", "ranks-disagree"}


class TracedRun(NamedTuple):
    """`diagnosis` says how the program failed, if it did."""

    traces: list[ev.Trace]
    diagnosis: str = ""


def is_script(path: Path) -> bool:
    """A script is a .py file, or one with no suffix that doesn't start as a trace does."""
    if path.is_dir():
        return False
    if not path.is_file():
        raise InputError(f"there is no file or folder {path}: give a Python script or a saved trace")
    if path.suffix:
        return path.suffix.lower() == ".py"
    try:
        with path.open("rb") as file:
            return not file.read(4).removeprefix(codecs.BOM_UTF8).startswith(b"{")
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}): give a Python script or a saved trace") from None


def record_script(
    command: Sequence[str], *, nproc: int, emulate: bool, timeout: float | None, keep_in: Path | None
) -> TracedRun:
    if not emulate:
        bridge.require()
    allow_idle = timeout is None
    if emulate and timeout is None:
        timeout = EMULATED_TIMEOUT_SECONDS
    if keep_in is not None:
        trace_file.make_folder(keep_in)
    started = time.time_ns() // 1000
    # A fresh folder, so that an earlier run's files are neither mixed in nor lost to a run that fails to start.
    with scratch_folder("traces", keep_in) as folder:
        outcome = Ranks(command, nproc, emulate, {"HPU_TP_TRACE": str(folder)}, timeout, allow_idle).run()
        traces = trace_file.load_traces(folder) if trace_file.trace_files(folder) else []
    note_endings(traces, outcome)
    if keep_in is not None:
        for trace in traces:
            trace_file.save_trace(trace, keep_in, started)
    return TracedRun(traces, outcome.diagnosis)


def note_endings(traces: list[ev.Trace], outcome: Outcome) -> None:
    """Adds what a rank could not write itself: that it left by os._exit, or that it hung where we record nothing."""
    unfinished = []
    for trace in traces:
        if ev.End() in trace.events[-1:] or len(trace.events) >= trace_file.MAX_EVENTS:
            continue
        if outcome.ok or (trace.world_size == len(outcome.statuses) and outcome.statuses[trace.rank] == 0):
            trace.events.append(ev.End())
        else:
            unfinished.append(trace)
    if outcome.hung and _CAUSES_OF_HANGS.isdisjoint(found.rule for found in explain(traces, 0).report.findings):
        for trace in unfinished:
            # Reading a queue or a socket is a rendezvous on the host, which launches no pending collective.
            trace.events.append(ev.Collective("hang", 0, "", (), False, (), (), (), "", 0, False, 0, 0))


def failures(report: Report, max_launches: int | None) -> list[str]:
    """Why the command exits with status 1."""
    reasons = []
    if report.diagnosis:
        reasons.append("the program did not finish")
    if report.findings:
        reasons.append(f"{len(report.findings)} hazard{'s' * (len(report.findings) > 1)} found")
    if max_launches is not None and (reason := _failure_of_limit(report, max_launches)):
        reasons.append(reason)
    return reasons


def _failure_of_limit(report: Report, max_launches: int) -> str | None:
    if report.stack.group not in ("lazy", "direct"):
        return "--max-launches has nothing to check, as no lazy graph ran"
    if not any(kind.is_headline for kind in report.kinds):
        return "--max-launches has nothing to check, as no step ran after warm-up: send the server a request"
    if report.launches.now > max_launches:
        return f"{report.launches.now} launches per step exceed --max-launches {max_launches}"
    if report.typical_step_has_gap:
        return "--max-launches cannot be checked, as the trace has a gap that may hide launches"
    if not report.warms_up and any(kind.is_headline and kind.captures >= kind.steps for kind in report.kinds):
        return "--max-launches cannot be checked, as each step captures a new HPU graph"
    return None
