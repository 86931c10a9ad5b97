"""What one rank did, in order. These structs are also the lines of a trace file: see docs/tools.md."""

from typing import Literal

import msgspec

VERSION = 2

TensorId = int
WorkId = int
At = int  # An index into the Location events of the same trace.
FormId = int  # An index into its Form events.
Microseconds = int  # Host time since the epoch.


class Event(msgspec.Struct, array_like=True, tag=str.lower, gc=False):
    """In a trace file, each subclass goes by its name in lower case."""


class Location(Event):
    """With `in_hpu_tp`, the line calls one of hpu_tp's collectives, and the event comes from inside that."""

    file: str
    line: int
    module: str
    in_hpu_tp: bool = False


class Form(Event):
    """A call without its values: the op or function, then what picks the recipe or the HPU graph in each argument."""

    parts: tuple[str, ...]


class Allocate(Event):
    """A tensor that owns device memory from the start: `empty`, or an upload."""

    tensor: TensorId


class Unseen(Event):
    """A tensor whose making was not recorded."""

    tensor: TensorId
    may_be_permuted: bool


class Gap(Event):
    """Device work took place that was not recorded. `tensor` is its result, or 0."""

    what: str
    tensor: TensorId
    at: At


class Upload(Event):
    """Comes after the event, if any, that gives the upload's effect on `tensor`."""

    tensor: TensorId
    blocking: bool
    at: At


class View(Event):
    tensor: TensorId
    parent: TensorId
    whole: bool
    at: At
    form: FormId = 0
    contiguous: bool = False


class Alias(Event):
    """Another name for `source`, as `detach` gives. To the bridge they are one tensor."""

    tensor: TensorId
    source: TensorId


class Compute(Event):
    """`listed` are the tensors read through a list argument; `writes` are changed in place; `results` are new."""

    op: str
    reads: tuple[TensorId, ...]
    listed: tuple[TensorId, ...]
    writes: tuple[TensorId, ...]
    results: tuple[TensorId, ...]
    at: At
    form: FormId = 0


class Free(Event):
    tensor: TensorId


class Mark(Event):
    at: At
    time: Microseconds


class Sync(Event):
    """The host needs the device. Downloads and uploads break the graph only if `tensor` is pending."""

    cause: Literal["item", "download", "strided download", "upload", "synchronize", "event", "stream"]
    tensor: TensorId | None
    at: At
    time: Microseconds


class Collective(Event):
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


class Wait(Event):
    work: WorkId
    at: At
    time: Microseconds


class Release(Event):
    """The program dropped its last reference to a Work."""

    work: WorkId


class Graph(Event):
    """The `tensors` of a replay take the place of the graph's marked inputs, with 0 where none does."""

    action: Literal["capture_begin", "capture_end", "replay"]
    graph: int
    at: At
    time: Microseconds
    tensors: tuple[TensorId, ...] = ()
    dry_run: bool = False


class GraphMemory(Event):
    """What the program told an HPU graph about its tensors. `destroy` is about another graph, during this capture.

    `reach` lists the arguments of a capture that its function also has in an attribute, a closure or a global.
    """

    action: Literal["mark_inputs", "mark_outputs", "clear_inputs", "destroy", "reach"]
    graph: int
    tensors: tuple[TensorId, ...]
    at: At


class GraphCall(Event):
    """A call of a function that is wrapped in HPU graphs. A tensor on the host is 0 among the `arguments`."""

    function: int
    form: FormId
    arguments: tuple[TensorId, ...]
    warmup_mode: bool
    at: At


class GraphReturn(Event):
    """Each call has its own numbers for its `results`, although all calls of one graph share their memory.

    They end with the tensors that the function leaves in attributes and variables, which keep their numbers.
    """

    results: tuple[TensorId, ...]


class Changed(Event):
    """Python state that the next replay will not look at again: a value read `at` a place, or a rebound tensor."""

    what: str
    old: TensorId
    new: TensorId
    at: At


class Unassigned(Event):
    """The next replay will not assign the `captured` tensor to a variable or attribute, which now `holds` this one."""

    captured: TensorId
    holds: TensorId


class Region(Event):
    """A call of a graph that Dynamo compiled."""

    at: At
    ends_in_break: bool


class ReplayedRegions(Event):
    """hpu_tp has called this many of the step's regions without their guards."""

    count: int


class GuardCheck(Event):
    """Dynamo searched its cache for a frame."""


class Compilation(Event):
    """`detail` is the guard that failed, or the reason for the graph break."""

    cause: Literal["first", "recompilation", "graph break"]
    detail: str
    at: At


class ReplayVerdict(Event):
    layer: str
    replayed: bool
    reason: str


class Step(Event):
    """Where a step may begin: a runner's step, `hpu_tp.step()`, or an outermost call of a module or a graph."""

    label: str
    kind: str = ""  # Only a runner says what its step is for.


class End(Event):
    """The program reached its end. A trace without this comes from a rank that was killed or hung."""


HOST_READS = ("item", "download", "strided download")
EXPLICIT_STEP = "hpu_tp.step"
UNSEEN_RESULT = "a tensor that no recorded op made"
RUNNER_STEP = "runner"
WARM_UP, PREFILL, DECODE, IDLE = "start-up and warm-up", "prefill", "decode", "idle"


def tensors_used(event: Event) -> tuple[TensorId, ...]:
    if isinstance(event, Compute):
        return event.reads + event.listed + event.writes
    if isinstance(event, Collective):
        return event.inputs + event.outputs
    if isinstance(event, View):
        return (event.parent,)
    if isinstance(event, Alias):
        return (event.source,)
    if isinstance(event, GraphCall):
        return event.arguments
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
    version: int = VERSION
    events: list[Event]

    def locations(self) -> list[Location]:
        return [event for event in self.events if type(event) is Location]

    def forms(self) -> list[tuple[str, ...]]:
        return [event.parts for event in self.events if type(event) is Form] or [()]
