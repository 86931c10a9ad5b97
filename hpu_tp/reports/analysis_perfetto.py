"""The launches of each rank as a timeline, in the Chrome trace format that Perfetto opens."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import msgspec

from hpu_tp.analysis.lazy_graph import Break
from hpu_tp.analysis.steps import GraphReplay
from hpu_tp.analysis.tables import AnalyzedRank

_PROCESS = 1


def render(ranks: list[AnalyzedRank]) -> bytes:
    timelines = [[entry for step in rank.recorded.steps for entry in step.entries] for rank in ranks]
    origin = min((entry.time for timeline in timelines for entry in timeline if entry.time), default=0)
    events = [{"ph": "M", "pid": _PROCESS, "name": "process_name", "args": {"name": "Predicted launches, host time"}}]
    for rank, timeline in zip(ranks, timelines, strict=True):
        track = {"pid": _PROCESS, "tid": rank.trace.rank + 1}  # Perfetto takes thread 0 for the kernel's idle task.
        events.append({**track, "ph": "M", "name": "thread_name", "args": {"name": f"rank {rank.trace.rank}"}})
        events.extend({**track, **event} for event in _slices(rank, timeline, origin))
    return msgspec.json.encode({"traceEvents": events, "displayTimeUnit": "ms"})


def _slices(rank: AnalyzedRank, timeline: list[Break | GraphReplay], origin: int) -> Iterator[dict[str, Any]]:
    """A launch lasts until the host's next break. The bridge's own breaks carry the time of the event before them."""
    clock = 0
    for entry, following in zip_longest(timeline, timeline[1:]):
        start = max(clock, entry.time - origin)
        clock = max(start + 1, following.time - origin if following else 0)
        span = {"ph": "X", "ts": start, "dur": clock - start}
        if isinstance(entry, GraphReplay):
            yield {**span, "cat": "replay", "name": "graph replay", "args": {"launches": entry.capture.launches}}
            continue
        where = rank.locations[entry.at]
        details = {"cause": entry.cause, "line": f"{where.file}:{where.line}", "module": where.module}
        if entry.launched:
            name = " + ".join(["compute"] * bool(entry.ops) + [queued.event.kind for queued in entry.collectives])
            yield {**span, "cat": "launch", "name": name or "copy", "args": {**details, "ops": entry.ops}}
        else:
            yield {"ph": "i", "s": "t", "ts": start, "cat": "empty", "name": f"{entry.cause} (empty)", "args": details}
