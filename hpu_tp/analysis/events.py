"""What one rank did, in order. These structs are also the lines of a trace file: see docs/traces.md."""

from typing import Literal

import msgspec

TensorId = int
WorkId = int
At = int  # An index into the Location events of the same trace.
Microseconds = int  # Host time since the epoch.


class _Event(msgspec.Struct, array_like=True, tag=str.lower, gc=False):
    pass


class Location(_Event):
    """With `in_hpu_tp`, the line calls one of hpu_tp's collectives, and the event comes from inside that."""

    file: str
    line: int
    module: str
    in_hpu_tp: bool = False


class Allocate(_Event):
    """A tensor that owns device memory from the start: `empty`, or an upload."""

    tensor: TensorId


class Unseen(_Event):
    """A tensor whose making was not recorded."""

    tensor: TensorId
    may_be_permuted: bool


class View(_Event):
    tensor: TensorId
    parent: TensorId
    whole: bool
    at: At


class Alias(_Event):
    """Another name for `source`, as `detach` gives. To the bridge they are one tensor."""

    tensor: TensorId
    source: TensorId


class Compute(_Event):
    """`listed` are the tensors read through a list argument; `writes` are changed in place; `results` are new."""

    op: str
    reads: tuple[TensorId, ...]
    listed: tuple[TensorId, ...]
    writes: tuple[TensorId, ...]
    results: tuple[TensorId, ...]
    at: At


class Free(_Event):
    tensor: TensorId


class Mark(_Event):
    at: At
    time: Microseconds


class Sync(_Event):
    """The host needs the device. Downloads and uploads break the graph only if `tensor` is pending."""

    cause: Literal["item", "download", "strided download", "upload", "synchronize", "event", "stream"]
    tensor: TensorId | None
    at: At
    time: Microseconds


class Collective(_Event):
    """`shape`, `dtype` and `nbytes` describe the first input. A collective on the host lists no tensors."""

    kind: str
    work: WorkId
    group: str
    ranks: tuple[int, ...]
    on_device: bool
    inputs: tuple[TensorId, ...]
    outputs: tuple[TensorId, ...]
    shape: tuple[int, ...]
    dtype: str
    nbytes: int
    sums: bool
    at: At
    time: Microseconds


class Wait(_Event):
    work: WorkId
    at: At
    time: Microseconds


class Release(_Event):
    """The program dropped its last reference to a Work."""

    work: WorkId


class Graph(_Event):
    action: Literal["capture_begin", "capture_end", "replay"]
    graph: int
    at: At
    time: Microseconds


class Step(_Event):
    """Where a step may begin: `hpu_tp.step()`, an outermost module call, or a replay outside any module."""

    label: str


class End(_Event):
    """The program reached its end. A trace without this comes from a rank that was killed or hung."""


HOST_READS = ("item", "download", "strided download")
EXPLICIT_STEP = "hpu_tp.step"

Event = (
    Location
    | Allocate
    | Unseen
    | View
    | Alias
    | Compute
    | Free
    | Mark
    | Sync
    | Collective
    | Wait
    | Release
    | Graph
    | Step
    | End
)


def tensors_used(event: Event) -> tuple[TensorId, ...]:
    if isinstance(event, Compute):
        return event.reads + event.listed + event.writes
    if isinstance(event, Collective):
        return event.inputs + event.outputs
    if isinstance(event, View):
        return (event.parent,)
    if isinstance(event, Alias):
        return (event.source,)
    return (event.tensor,) if isinstance(event, Sync) and event.tensor is not None else ()


class Stack(msgspec.Struct, frozen=True, kw_only=True):
    """The facts about the bridge that decide where it breaks the graph."""

    group: Literal["none", "eager", "direct", "lazy"] = "lazy"
    bridge_version: str | None = None
    signal_from_graph: bool = False
    output_permute: bool = True
    sums_fp16: bool = False


class Trace(msgspec.Struct, kw_only=True):
    """`from_start` is false if work may have been pending when the recording began."""

    rank: int = 0
    world_size: int = 1
    stack: Stack = Stack()
    from_start: bool = True
    events: list[Event]

    def locations(self) -> list[Location]:
        return [event for event in self.events if type(event) is Location]
