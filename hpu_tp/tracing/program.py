"""HPU_TP_TRACE: records a whole process into a folder. Importing this loads neither torch nor the bridge."""

import atexit
import logging
import os
import sys
from pathlib import Path

from hpu_tp import bridge
from hpu_tp.analysis import events as ev
from hpu_tp.analysis import trace_file
from hpu_tp.errors import InputError

_MAY_BLOCK = (ev.Collective, ev.Wait, ev.Mark, ev.Sync, ev.Graph, ev.Release, ev.End)

_log = logging.getLogger("hpu_tp")
_recording: "_Recording | None" = None


def record_program(folder: str | Path) -> None:
    """Records from when the bridge is loaded until the process ends. Later calls do nothing."""
    global _recording
    if _recording is None:
        _recording = _Recording(Path(folder).absolute())
        bridge.when_loaded(_recording.start)


class _Recording:
    def __init__(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"HPU_TP_TRACE={folder} cannot be a folder ({error.strerror}): name another") from None
        self._folder = folder
        self._from_start = bridge.state() is bridge.State.ABSENT or not _is_distributed()
        self._unwritten: list[ev.Event] = []
        self._count = 0
        self._writer: trace_file.TraceWriter | None = None

    def start(self) -> None:
        from hpu_tp.tracing.session import Session

        self._process = os.getpid()
        self._session = Session(self._collect)
        atexit.register(self._finish)

    def _finish(self) -> None:
        self._session.close()
        if self._count > 1:  # A process that never used the device leaves no file.
            self._collect(ev.End())

    def _collect(self, event: ev.Event) -> None:
        self._count += 1
        if self._count > trace_file.MAX_EVENTS or os.getpid() != self._process:
            if self._count == trace_file.MAX_EVENTS + 1:
                _log.warning("the trace stops here, at its limit of %d events", trace_file.MAX_EVENTS)
            return
        self._unwritten.append(event)
        if isinstance(event, _MAY_BLOCK):
            if self._writer is None and (_is_distributed() or isinstance(event, ev.End) or "RANK" in os.environ):
                self._writer = self._open()
            if self._writer is not None:
                self._writer.append(self._unwritten)
                self._unwritten.clear()

    def _open(self) -> trace_file.TraceWriter:
        import torch.distributed as dist

        from hpu_tp.tracing.recorder import current_stack

        if _is_distributed():
            rank, world_size = dist.get_rank(), dist.get_world_size()
        else:
            rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        is_rank = _is_distributed() or "RANK" in os.environ
        name = trace_file.file_name(rank) if is_rank else f"process-{self._process}.jsonl"
        header = trace_file.Header(rank=rank, world_size=world_size, stack=current_stack(), from_start=self._from_start)
        return trace_file.TraceWriter(self._folder / name, header)


def _is_distributed() -> bool:
    dist = sys.modules.get("torch.distributed")
    return dist is not None and dist.is_available() and dist.is_initialized()
