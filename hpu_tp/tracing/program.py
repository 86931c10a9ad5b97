"""HPU_TP_TRACE: records a whole process into a folder. Importing this loads neither torch nor the bridge."""

import atexit
import logging
import os
import sys
import time
from pathlib import Path

from hpu_tp import bridge
from hpu_tp.analysis import events as ev
from hpu_tp.analysis import trace_file

# A server may be killed while it waits for its next step.
_MAY_BLOCK = (ev.Collective, ev.Wait, ev.Mark, ev.Sync, ev.Graph, ev.Release, ev.Step)
_NEEDS_NO_DEVICE = (ev.Location, ev.Form, ev.Step, ev.GuardCheck, ev.Compilation, ev.Region)
_MOST_UNWRITTEN = 10_000

_log = logging.getLogger("hpu_tp")
_recording: "_ProgramTrace | None" = None


def record_program(folder: str | Path) -> None:
    """Records from when the bridge is loaded until the process ends. Later calls do nothing."""
    global _recording
    if _recording is None:
        _recording = _ProgramTrace(Path(folder).absolute())
        bridge.when_loaded(_recording.start)
        _recording.precedes_bridge = True  # Only a start that is still to come reads this.


class _ProgramTrace:
    """It writes before anything that may block, so that a rank that is killed leaves what led to its hang."""

    def __init__(self, folder: Path) -> None:
        trace_file.make_folder(folder)
        self._folder = folder
        self._from_start = not _is_distributed() or bridge.state() is bridge.State.ABSENT
        self.precedes_bridge = False
        self._started = time.time_ns() // 1000
        self._unwritten: list[ev.Event] = []
        self._count = 0
        self._writer: trace_file.TraceWriter | None = None
        self._has_rank = False
        self._stopped = False

    def start(self) -> None:
        from hpu_tp.tracing.tracer import Tracer

        self._tracer = Tracer(self._collect, sees_all=self.precedes_bridge)
        atexit.register(self._finish)
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        """A worker forked before its parent used the device gets a trace of its own. Any other child gets none."""
        self._stopped = self._writer is not None

    def _finish(self) -> None:
        self._tracer.close()
        if self._writer is not None and not self._stopped:
            self._unwritten.append(ev.End())
            self._write()

    def _collect(self, event: ev.Event) -> None:
        if self._stopped:
            return
        self._unwritten.append(event)
        self._count += 1
        if self._count == trace_file.MAX_EVENTS:
            self._write()
            self._stop(f"it has reached its limit of {trace_file.MAX_EVENTS} events")
        elif self._writer is None:
            if not isinstance(event, _NEEDS_NO_DEVICE):  # A process that never uses the device leaves no file.
                self._write()
        elif isinstance(event, _MAY_BLOCK) or len(self._unwritten) > _MOST_UNWRITTEN:
            self._write()

    def _write(self) -> None:
        try:
            self._named_writer().append(self._unwritten)
        except OSError as error:
            self._stop(f"{self._folder} cannot be written ({error.strerror})")
        self._unwritten.clear()

    def _stop(self, reason: str) -> None:
        self._stopped = True
        _log.warning("the program goes on, but its trace stops here: %s", reason)

    def _named_writer(self) -> trace_file.TraceWriter:
        """The file is named after the process until that joins a group, and then after its rank."""
        if self._writer is None:
            from hpu_tp.tracing.recorder import current_stack

            header = trace_file.Header(
                rank=0, world_size=1, stack=current_stack(), from_start=self._from_start, started=self._started
            )
            self._writer = trace_file.TraceWriter(self._folder / f"process-{os.getpid()}.jsonl", header)
        if not self._has_rank and _is_distributed():
            dist = sys.modules["torch.distributed"]
            self._writer.give_rank(dist.get_rank(), dist.get_world_size())
            self._has_rank = True
        return self._writer


def _is_distributed() -> bool:
    dist = sys.modules.get("torch.distributed")
    return dist is not None and dist.is_available() and dist.is_initialized()
