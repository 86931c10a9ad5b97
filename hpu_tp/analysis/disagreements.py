"""The rule for ranks that are out of step, shared by the analyzer and the watchdog."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from itertools import zip_longest

from hpu_tp.analysis import events as ev
from hpu_tp.kinds import KINDS, Kind


def signature(kind: str, dtype: str, shape: tuple[int, ...]) -> Hashable:
    """What must be equal on all ranks of a collective. Only the number of elements travels, not the shape."""
    count = math.prod(shape)
    return kind, dtype, KINDS.get(kind, Kind()).sizes_may_differ or count


def sides(by_rank: Mapping[int, Hashable]) -> list[list[int]]:
    """The ranks that agree with each other, the largest side first."""
    found = defaultdict(list)
    for rank in sorted(by_rank):
        found[by_rank[rank]].append(rank)
    return sorted(found.values(), key=len, reverse=True)


def minority(by_rank: Mapping[int, Hashable]) -> set[int]:
    """Empty if all ranks agree, and in a tie."""
    largest, *others = sides(by_rank)
    return set(by_rank) - set(largest) if others and len(largest) > len(others[0]) else set()


def disagreements(traces: list[ev.Trace]) -> Iterator[tuple[list[int], dict[int, ev.Collective | None]]]:
    """For each group's first mismatch: the ranks out of step, and what each rank issued, or None if it ended first."""
    finished = {trace.rank: isinstance(trace.events[-1], ev.End) for trace in traces if trace.events}
    issued: dict[tuple[str, tuple[int, ...]], dict[int, list[ev.Collective]]] = defaultdict(lambda: defaultdict(list))
    for trace in traces:
        for event in trace.events:
            if type(event) is ev.Collective and not KINDS.get(event.kind, Kind()).pairwise:
                issued[event.group, event.ranks][trace.rank].append(event)
    for (_, members), by_rank in issued.items():
        ranks = [rank for rank in members if rank in finished]
        for row in zip_longest(*(by_rank[rank] for rank in ranks)):
            # A rank that was cut off says nothing about what it would have issued.
            calls = {rank: call for rank, call in zip(ranks, row, strict=True) if call or finished[rank]}
            signatures = {rank: call and signature(call.kind, call.dtype, call.shape) for rank, call in calls.items()}
            if len(set(signatures.values())) > 1:
                yield sorted(minority(signatures) or calls), calls
                break
