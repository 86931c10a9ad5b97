"""`hpu_tp.analyze()`: the analyzer as a context manager."""

from pathlib import Path

import torch.distributed as dist

from hpu_tp import bridge
from hpu_tp.analysis import events as ev
from hpu_tp.analysis.explain import explain
from hpu_tp.analysis.report import Report
from hpu_tp.analysis.trace_file import save_trace
from hpu_tp.errors import HpuTpError
from hpu_tp.settings import Settings
from hpu_tp.tracing.recorder import current_stack, now
from hpu_tp.tracing.tracer import Tracer


class Analysis:
    """Records this rank while the block runs. Afterwards `report()` explains it, and `save()` keeps the trace."""

    def __init__(self, nothing_pending: bool) -> None:
        if bridge.state() is bridge.State.ABSENT:
            raise HpuTpError("there is no lazy graph to analyze: import habana_frameworks.torch first")
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.trace = ev.Trace(rank=rank, world_size=size, stack=current_stack(), from_start=nothing_pending, events=[])

    def __enter__(self) -> "Analysis":
        self._started = now()
        self._tracer = Tracer(self.trace.events.append)
        return self

    def __exit__(self, error_type: type | None, *details: object) -> None:
        self._tracer.close()
        if error_type is None:
            self.trace.events.append(ev.End())

    def report(self) -> Report:
        return explain([self.trace], Settings.from_env().isolate_bytes).report

    def save(self, folder: str | Path) -> Path:
        """Writes this rank's file, for `hpu-tp analyze FOLDER`."""
        return save_trace(self.trace, Path(folder), self._started)


def analyze(nothing_pending: bool = False) -> Analysis:
    """Pass `nothing_pending` right after a break. Otherwise the block's first break is taken to launch earlier work."""
    return Analysis(nothing_pending)
