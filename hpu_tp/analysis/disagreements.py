"""Finds the first collective of each group on which its ranks differ (H16)."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import zip_longest

from hpu_tp.analysis import events as ev

_PAIRWISE = ("send", "recv")
_SIZES_MAY_DIFFER = ("all_to_all", "all_to_all_list", "all_gather_list", "reduce_scatter_list", "gather", "scatter")

Sides = dict[int, ev.Collective | None]


def disagreements(traces: list[ev.Trace]) -> Iterator[tuple[list[int], Sides]]:
    """The ranks that are out of step, and what each rank of the group issued there: None if it ended first."""
    finished = {trace.rank: isinstance(trace.events[-1], ev.End) for trace in traces if trace.events}
    issued: dict[tuple[str, tuple[int, ...]], dict[int, list[ev.Collective]]] = defaultdict(lambda: defaultdict(list))
    for trace in traces:
        for event in trace.events:
            if type(event) is ev.Collective and event.kind not in _PAIRWISE:
                issued[event.group, event.ranks][trace.rank].append(event)
    for (_, members), by_rank in issued.items():
        ranks = [rank for rank in members if rank in finished]
        for calls in zip_longest(*(by_rank[rank] for rank in ranks)):
            # A rank that was cut off says nothing about what it would have issued.
            sides = {rank: call for rank, call in zip(ranks, calls, strict=True) if call or finished[rank]}
            votes = Counter(map(_signature, sides.values())).most_common()
            if len(votes) > 1:
                majority = votes[0][0] if votes[0][1] > votes[1][1] else None
                yield [rank for rank, call in sides.items() if _signature(call) != majority], sides
                break


def _signature(call: ev.Collective | None) -> tuple[object, ...]:
    return () if call is None else (call.kind, call.dtype, call.kind in _SIZES_MAY_DIFFER or call.nbytes)
