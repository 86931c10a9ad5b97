"""What the analyzer found. This is also the layout of `analyze --json`."""

from msgspec import Struct

from hpu_tp.analysis.events import Stack
from hpu_tp.analysis.verdicts import Grade, Verdict


class Place(Struct, frozen=True):
    """One access to a tensor: an op or a collective, and where it ran."""

    what: str
    file: str
    line: int
    module: str


class SiteRow(Struct, frozen=True):
    """One explicit mark_step line. `conflict` holds the accesses on either side that decide the verdict."""

    file: str
    line: int
    verdict: Verdict
    rule: str
    reason: str
    grade: Grade
    change: str
    conflict: tuple[Place, ...]


class BreakRow(Struct):
    """The breaks with one cause at one line, identical layers folded. A replay repeats those of its capture."""

    cause: str
    file: str
    line: int
    module: str
    per_step: int = 0
    launches_per_step: int = 0
    calls: int = 0  # In the whole run, replays aside.
    launches: int = 0


class Finding(Struct):
    """A hazard that is already in the program, or a chance to save work."""

    file: str
    line: int
    rule: str
    reason: str
    conflict: tuple[Place, ...]
    ranks: list[int]


class CollectiveRow(Struct):
    """`wire_dtype` and `wire_bytes` include the bridge's hidden casts. Bytes are one rank's, in its largest call."""

    kind: str
    file: str
    line: int
    module: str
    dtype: str
    wire_dtype: str
    wire_bytes: int = 0
    calls: int = 0


class Launch(Struct, frozen=True):
    cause: str
    file: str
    line: int
    ops: int
    collectives: tuple[str, ...]


class LayerLaunches(Struct, frozen=True):
    """The launches of one repeated module, or of the start of a step if there is none. The lists may be cut short."""

    module: str
    launches_before: int
    launches_after: int
    before: list[Launch]
    after: list[Launch]


class Launches(Struct, frozen=True):
    """Predicted for the busiest rank's typical step. The floor is one per dependent collective, and one to finish."""

    now: int
    advised: int
    floor: int
    whole_run: int
    source: str = "predicted from the trace"


class CountsPerStep(Struct, frozen=True):
    """Of one step. None means that the trace does not say. `regions` include those that hpu_tp replayed."""

    launches: int
    collectives: int
    replays: int
    blocking_uploads: int | None
    regions: int
    replayed_regions: int
    guard_checks: int | None
    graph_breaks: int


class StepKind(Struct, frozen=True):
    """Steps that ran the same. Warm-up has no `per_step`. The last three counts are for all of the steps together."""

    name: str
    steps: int
    is_headline: bool
    per_step: CountsPerStep | None
    captures: int
    new_recipes: int | None
    recompilations: int


class RankGroup(Struct, frozen=True):
    """Ranks whose typical steps are alike, as are those of one pipeline stage."""

    ranks: list[int]
    kinds: list[StepKind]
    launches: Launches
    breaks: list[BreakRow]


class LineCount(Struct):
    """How often something happened at one line, identical layers folded. `detail` is from the last time."""

    what: str
    file: str
    line: int
    module: str
    count: int = 0
    detail: str = ""


class ReplayRow(Struct, frozen=True):
    """Whether hpu_tp calls these compiled layers without their guards, and if not, why."""

    layers: list[str]
    replayed: bool
    reason: str


class Compiled(Struct, frozen=True):
    """`regions` are those of the typical step, in order. `graph_breaks` are all that Dynamo met."""

    regions: list[LineCount]
    graph_breaks: list[LineCount]
    replay: list[ReplayRow]


class TimeSaved(Struct, frozen=True):
    """Per step. It is always an estimate: launches saved times a cost per launch, whose origin `basis` gives."""

    low_ms: float
    high_ms: float
    basis: str


class Report(Struct, frozen=True, kw_only=True):
    """`ranks` counts those that left a trace. `diagnosis` says how the program hung or died, if it did.

    `kinds`, `launches`, `breaks` and `after_warm_up` are the busiest rank's. `rank_groups` is empty if all are alike.
    """

    stack: Stack
    ranks: int
    world_size: int
    steps: int
    unfinished_ranks: list[int]
    launches: Launches
    time_saved: TimeSaved
    sites: list[SiteRow]
    breaks: list[BreakRow]
    findings: list[Finding]
    opportunities: list[Finding]
    collectives: list[CollectiveRow]
    layer: LayerLaunches
    kinds: list[StepKind]
    warms_up: bool
    after_warm_up: list[LineCount]
    rank_groups: list[RankGroup]
    gaps: list[LineCount]
    typical_step_has_gap: bool
    compiled: Compiled | None
    diagnosis: str = ""
