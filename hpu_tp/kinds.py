"""The kinds of collective, and how Intel's bridge treats each. Traces and journals hold these names."""

from typing import Literal, NamedTuple


class Kind(NamedTuple):
    reduces: bool = False
    """It combines the ranks' values, where the others only move them."""
    pairwise: bool = False
    """Only two ranks take part, so it has no place in the group's sequence."""
    sizes_may_differ: bool = False
    awaits_a_source: bool = False
    """A rank may sit in it for as long as the source has nothing to send."""
    examined: bool = False
    """The rules can judge the break before it."""
    groupable: bool = False
    """The Communicator has a `_many` form of it."""
    marked_by_runners: bool = False
    """Intel's runners call mark_step before it."""
    cast: Literal["sum", "exchange", "sum unless lazy"] | None = None
    """Where the bridge sends some dtypes as fp32. Lazy collectives leave out the last."""
    padded: bool = False
    """The bridge resizes an odd number of 1-byte values."""
    fuses_views: bool = False
    """Releases after 1.19 let it read a contiguous view's base, where 1.19 gives it a copy."""
    breaks_after: bool = False
    """With lazy collectives it ends its launch, even if nobody waits."""


KINDS: dict[str, Kind] = {}


def _named(name: str, kind: Kind) -> str:
    KINDS[name] = kind
    return name


ALL_REDUCE = _named("all_reduce", Kind(reduces=True, examined=True, groupable=True, marked_by_runners=True, cast="sum"))
ALL_GATHER = _named(
    "all_gather", Kind(examined=True, groupable=True, marked_by_runners=True, padded=True, fuses_views=True)
)
ALL_GATHER_LIST = _named("all_gather_list", Kind(sizes_may_differ=True, examined=True, padded=True, fuses_views=True))
REDUCE_SCATTER = _named("reduce_scatter", Kind(reduces=True, examined=True, cast="sum unless lazy"))
REDUCE_SCATTER_LIST = _named("reduce_scatter_list", Kind(reduces=True, sizes_may_differ=True, cast="sum"))
ALL_TO_ALL = _named("all_to_all", Kind(sizes_may_differ=True, examined=True, cast="exchange", fuses_views=True))
ALL_TO_ALL_LIST = _named("all_to_all_list", Kind(sizes_may_differ=True, cast="exchange", breaks_after=True))
BROADCAST = _named("broadcast", Kind(awaits_a_source=True, examined=True, padded=True, breaks_after=True))
REDUCE = _named("reduce", Kind(reduces=True, cast="sum"))
GATHER = _named("gather", Kind(sizes_may_differ=True, breaks_after=True))
SCATTER = _named("scatter", Kind(sizes_may_differ=True, awaits_a_source=True, breaks_after=True))
SEND = _named("send", Kind(pairwise=True, padded=True))
RECV = _named("recv", Kind(pairwise=True, awaits_a_source=True, padded=True))
BARRIER = _named("barrier", Kind())
BROADCAST_DICT = _named("broadcast_dict", Kind(sizes_may_differ=True, awaits_a_source=True))
