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
    breaks_after: bool = False
    """With lazy collectives it ends its launch, even if nobody waits."""


KINDS: dict[str, Kind] = {
    "all_reduce": Kind(reduces=True, examined=True, groupable=True, marked_by_runners=True, cast="sum"),
    "all_gather": Kind(examined=True, groupable=True, marked_by_runners=True, padded=True),
    "all_gather_list": Kind(sizes_may_differ=True, examined=True, padded=True),
    "reduce_scatter": Kind(reduces=True, examined=True, cast="sum unless lazy"),
    "reduce_scatter_list": Kind(reduces=True, sizes_may_differ=True, cast="sum"),
    "all_to_all": Kind(sizes_may_differ=True, examined=True, cast="exchange"),
    "all_to_all_list": Kind(sizes_may_differ=True, cast="exchange", breaks_after=True),
    "broadcast": Kind(awaits_a_source=True, examined=True, padded=True, breaks_after=True),
    "reduce": Kind(reduces=True, cast="sum"),
    "gather": Kind(sizes_may_differ=True, breaks_after=True),
    "scatter": Kind(sizes_may_differ=True, awaits_a_source=True, breaks_after=True),
    "send": Kind(pairwise=True, padded=True),
    "recv": Kind(pairwise=True, awaits_a_source=True, padded=True),
    "barrier": Kind(),
    "broadcast_dict": Kind(sizes_may_differ=True, awaits_a_source=True),
}
