"""Finds the stale and lost values that come of HPU graphs, which reuse their memory and run no Python on replay.

A value is first only marked as spoiled. It becomes a finding when the program, or a replay, uses it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat, zip_longest
from typing import Any, NamedTuple, Protocol

from hpu_tp.analysis import events as ev
from hpu_tp.analysis.memory import Access, Buffer, Tensor, Toucher, access
from hpu_tp.analysis.recipes import difference

GRAPH_HAZARDS = {
    "graph-output-overwritten": "All calls of an HPU graph return the same memory, so a later call has overwritten "
    "this result. Clone it before the next call.",
    "graph-input-overwritten": "The graph keeps the tensors of its first call, and copies later arguments into them, "
    "so this one has lost its value. Give the first call a clone.",
    "graph-update-lost": "A replay writes to the tensors of its capture, which are not the ones that the program reads "
    "here. Return a new tensor from the graph, and use that.",
    "graph-input-replaced": "The graph still reads the tensor that it captured, although the program has replaced it. "
    "Update it with copy_, or pass it as an argument.",
    "graph-host-value": "A replay repeats no Python and no upload, so it goes on with what the capture saw. "
    "Pass the value as an argument on the device.",
    "graph-key-too-loose": "This call replays a graph that was captured for other arguments, since the graph's key "
    "cannot tell them apart. Make the arguments alike, or wrap the function twice.",
    "graph-value-freed": "With disable_tensor_cache the graph frees what it does not return, and clear_inputs frees "
    "what it updates. Return this tensor, or name it in cache_tensors_list.",
    "graph-not-run": "A dry run, or a call with warmup_mode, computes nothing. Replay the graph before using this.",
    "capture-cut-short": "Freeing any HPU graph ends the capture in progress, so this graph lacks its later ops. "
    "Call gc.collect() before capturing.",
    "host-read-in-capture": "A value read on the host during capture is meaningless in a dry run, and is never read "
    "again on replay. Move the read out of the graph.",
}
_OVERWRITING = ("copy_", "fill_", "zero_", "upload")


class Reporter(Protocol):
    def __call__(self, rule: str, at: ev.At, *conflict: Access) -> None: ...


@dataclass(eq=False)
class HpuGraph:
    """`reads` and `updates` are of memory that is older than the capture. `inputs` are those that a replay is given."""

    began: Access
    dry_run: bool
    call: ev.GraphCall | None
    inputs: Sequence[Tensor | None]
    last_run: Access
    runs: int = 0
    reads: dict[Buffer, Access] = field(default_factory=dict)
    updates: dict[Buffer, Access] = field(default_factory=dict)
    made: dict[Buffer, Access] = field(default_factory=dict)
    uploaded: dict[Buffer, Access] = field(default_factory=dict)
    returned: set[Buffer] = field(default_factory=set)
    touched: dict[ev.TensorId, Tensor] = field(default_factory=dict)  # The program may have dropped them since.
    aliases: set[ev.TensorId] = field(default_factory=set)  # Those made during the capture.
    reached: set[ev.TensorId] = field(default_factory=set)  # Other ways than its arguments to their memory.
    suspects: set[Buffer] = field(default_factory=set)  # Reads that were dropped or spoiled since the last replay.
    fault: tuple[Access, Access] | None = None  # An upload that every replay lacks.


@dataclass
class _WrappedCall:
    event: ev.GraphCall
    graph: HpuGraph | None = None
    patched: set[Buffer] = field(default_factory=set)
    replaced: set[Buffer] = field(default_factory=set)


class _Spoil(NamedTuple):
    """It lasts until `maker` has run again."""

    rule: str
    at: ev.At
    cause: Access
    maker: HpuGraph | None
    runs: int


class _Result(NamedTuple):
    """What a tensor holds is valid for one run of a graph. It is `assumed` if only its unused age suggests that."""

    graph: HpuGraph
    run: int
    at: ev.At
    rule: str = "graph-output-overwritten"
    assumed: bool = False


class _Copies(NamedTuple):
    """An argument, and the copies of it that one run returned in its place."""

    graph: HpuGraph
    run: int
    buffers: list[Buffer]


class GraphHazards:
    """The names of its methods say whether they see an event before the lazy graph does, or after."""

    def __init__(self, trace: ev.Trace, tensors: dict[ev.TensorId, Tensor], report: Reporter) -> None:
        self.graphs: dict[int, HpuGraph] = {}
        self.capturing: HpuGraph | None = None
        self.are_used = False  # Until then, there is no need to show it frees, or to call `after`.
        self._forms = trace.forms()
        self._knows_inputs = trace.version > 1
        self._tensors = tensors
        self._report = report
        self._calls: list[_WrappedCall] = []
        self._changes: list[ev.Changed | ev.Unassigned] = []
        self._maker: dict[Buffer, HpuGraph] = {}
        self._readers: dict[Buffer, list[HpuGraph]] = defaultdict(list)
        self._spoiled: dict[Buffer, _Spoil] = {}
        self._results: dict[ev.TensorId, _Result] = {}
        self._copies: dict[Buffer, _Copies] = {}
        self._run_last_used: dict[Buffer, int] = {}
        self._replacements: dict[Buffer, Access | None] = {}
        self._just_made: Access | None = None

    def before_use(self, event: Toucher, reads: Sequence[ev.TensorId], writes: Sequence[ev.TensorId]) -> None:
        use, graph = access(event), self.capturing
        self._just_made = None
        if use.what == "copy_" and graph is None and self._calls and self._calls[-1].graph is None:
            return  # The wrapper's own copies are judged with their replay.
        if graph is not None and use.what in ev.HOST_READS:
            self._report("host-read-in-capture", use.at, use)
        if isinstance(event, ev.Compute) and event.listed:
            self._check_repeats(event.listed, use)
        for number in reads:
            self._use(number, use)
        for number in writes:
            tensor = self._tensors[number]
            if use.what in _OVERWRITING and tensor.whole and number not in self._results:
                self._spoiled.pop(tensor.buffer, None)
            else:
                self._use(number, use)
            self._spoil_copies(tensor.buffer, use)
            if graph is not None:
                graph.touched[number] = tensor
                self._note_update(graph, tensor, use)

    def after(self, event: Any) -> None:
        capturing = self.capturing
        match type(event):
            case ev.Compute if event.results:
                self._just_made = made = access(event)
                if capturing is not None:
                    capturing.made.update({self._tensors[number].buffer: made for number in event.results})
            case ev.View | ev.Alias:
                self._after_alias(event)
            case ev.Allocate | ev.Gap if capturing is not None and event.tensor:
                capturing.made[self._tensors[event.tensor].buffer] = Access("empty", capturing.began.at)
            case ev.Upload:
                self._just_made = Access("upload", event.at)
                if capturing is not None and event.tensor and self._tensors[event.tensor].parent is None:
                    capturing.uploaded[self._tensors[event.tensor].buffer] = self._just_made
            case ev.Changed | ev.Unassigned:
                self._changes.append(event)
            case ev.GraphMemory:
                self._after_memory(event)
            case ev.GraphReturn:
                self._after_return(event)

    def _after_alias(self, event: ev.View | ev.Alias) -> None:
        source = event.parent if isinstance(event, ev.View) else event.source
        maker = self._maker.get(self._tensors[source].buffer)
        if self.capturing is not None:
            self.capturing.touched[source] = self._tensors[source]
            self.capturing.aliases.add(event.tensor)
        if source in self._results:
            self._results[event.tensor] = self._results[source]
        elif maker is not None and maker.call is None and maker.runs and self.capturing is None:
            self._results[event.tensor] = _Result(maker, maker.runs, maker.last_run.at, assumed=True)

    def before_free(self, event: ev.Free) -> None:
        self._results.pop(event.tensor, None)
        buffer = self._tensors[event.tensor].buffer
        if buffer.holders == 1 and buffer in self._readers:
            self._replacements[buffer] = self._just_made
            self._suspect(buffer)

    def before_call(self, event: ev.GraphCall) -> None:
        self.are_used = True
        self._calls.append(_WrappedCall(event))

    def follow(self, event: ev.Graph) -> Iterable[Buffer]:
        """Gives the arguments that a replay updates in place."""
        self.are_used = True
        self._just_made = None
        call = self._calls[-1] if self._calls else None
        if event.action == "capture_begin":
            began = Access("capture", event.at)
            inputs = self._given(call.event.arguments) if call else ()
            graph = HpuGraph(began, event.dry_run, call.event if call else None, inputs, began)
            self.capturing = self.graphs[event.graph] = graph
        elif event.graph not in self.graphs:
            return ()
        graph = self.graphs[event.graph]
        if call is not None:
            call.graph = graph
        if event.action == "capture_end":
            self._end_capture(graph)
        return self._replay(graph, event, call) if event.action == "replay" else ()

    def _after_memory(self, event: ev.GraphMemory) -> None:
        if (graph := self.graphs.get(event.graph)) is None:
            return
        if event.action == "mark_inputs":
            graph.inputs = self._given(event.tensors)
        elif event.action == "reach":
            graph.reached.update(event.tensors)
        elif event.action == "destroy":
            self._report("capture-cut-short", event.at, graph.began, Access("freeing another graph", event.at))
        elif event.action == "mark_outputs":
            graph.returned |= {self._tensors[number].buffer for number in event.tensors if number}
            for buffer, made in graph.made.items():
                if buffer not in graph.returned and buffer not in graph.uploaded:
                    self._spoil(buffer, "graph-value-freed", made.at, made, None)
        else:
            for buffer in graph.updates.keys() - graph.returned:
                self._spoil(buffer, "graph-value-freed", event.at, Access("clear_inputs", event.at), None)

    def _after_return(self, event: ev.GraphReturn) -> None:
        call = self._calls.pop()
        graph, at = call.graph, call.event.at
        for number in event.results:
            buffer = self._tensors[number].buffer
            if graph is None or graph.call is not call.event:  # A capture may pass another run's result on.
                self._results.pop(number, None)
            if graph is None:
                if call.event.warmup_mode and buffer in self._maker:
                    self._results[number] = _Result(self._maker[buffer], -1, at, "graph-not-run")
            elif buffer in call.patched:
                self._results[number] = _Result(graph, -1, at, "graph-update-lost")
            elif buffer in graph.made or buffer in call.replaced:
                self._results[number] = _Result(graph, graph.runs, at)
        if graph is not None and graph.call is call.event:
            graph.returned |= {self._tensors[number].buffer for number in event.results}
            for buffer in graph.returned:
                self._note_read(graph, buffer, Access("return", at))

    def _given(self, numbers: Iterable[ev.TensorId]) -> list[Tensor | None]:
        return [self._tensors[number] if number else None for number in numbers]

    def _use(self, number: ev.TensorId, use: Access) -> None:
        buffer = self._tensors[number].buffer
        result, spoil, maker = self._results.get(number), self._spoil_of(buffer), self._maker.get(buffer)
        if result is not None and result.run != result.graph.runs:
            skipped = result.rule == "graph-not-run"
            cause = Access("call with warmup_mode", result.at) if skipped else result.graph.last_run
            self._report(result.rule, result.at, cause, use)
        elif spoil is not None and not (result is not None and spoil.cause is result.graph.last_run):
            self._report(spoil.rule, spoil.at, spoil.cause, use)
        elif result is not None and result.assumed:
            del self._results[number]
        if maker is not None:
            self._run_last_used[buffer] = maker.runs
        if self.capturing is not None:
            self.capturing.touched[number] = self._tensors[number]
            self._note_read(self.capturing, buffer, use)

    def _note_read(self, graph: HpuGraph, buffer: Buffer, use: Access) -> None:
        if buffer not in graph.made and buffer not in graph.reads:
            graph.reads[buffer] = use
            self._readers[buffer].append(graph)

    def _check_repeats(self, listed: Sequence[ev.TensorId], use: Access) -> None:
        """One output that is listed once for each run was collected in the belief that each run makes a new one."""
        for number, count in Counter(listed).items():
            buffer = self._tensors[number].buffer
            maker = self._maker.get(buffer)
            if maker and maker.call is None and 1 < count <= maker.runs - self._run_last_used.get(buffer, -1):
                self._report("graph-output-overwritten", maker.last_run.at, maker.last_run, use)

    def _note_update(self, graph: HpuGraph, tensor: Tensor, use: Access) -> None:
        if tensor.buffer in graph.uploaded:
            graph.fault = graph.uploaded[tensor.buffer], use
        if tensor.buffer not in graph.made:
            graph.updates[tensor.buffer] = use
            self._note_read(graph, tensor.buffer, use)  # Even one that it only fills must stay the program's.

    def _end_capture(self, graph: HpuGraph) -> None:
        self.capturing = None
        graph.made = {buffer: made for buffer, made in graph.made.items() if buffer.holders}
        self._maker.update(dict.fromkeys(graph.made, graph))
        if graph.call is not None:
            given = {tensor.buffer for tensor in graph.inputs if tensor}
            others = graph.touched.keys() - graph.aliases - set(graph.call.arguments)
            graph.reached = {number for number in others if graph.touched[number].buffer in given}
        graph.aliases.clear()
        if graph.dry_run:
            for buffer in (graph.made.keys() | graph.updates.keys()) - graph.uploaded.keys():
                self._spoil(buffer, "graph-not-run", graph.began.at, Access("dry run", graph.began.at), graph)

    def _replay(self, graph: HpuGraph, event: ev.Graph, call: _WrappedCall | None) -> list[Buffer]:
        replay = Access("replay", event.at)
        for buffer in self._copies.keys() & graph.updates.keys():
            self._spoil_copies(buffer, graph.updates[buffer])
        updated = self._take_arguments(graph, event, call, replay)
        graph.runs, graph.last_run = graph.runs + 1, replay
        if graph.fault is not None and graph.runs > graph.dry_run:
            self._report("graph-host-value", graph.fault[0].at, *graph.fault)
        if call is None or graph.call is not call.event:  # A dry run's own replay is the call that Python ran.
            self._check_reads(graph, self._given(call.event.arguments if call else event.tensors), replay)
        if call is not None and graph.call is not None and graph.call.form != call.event.form:
            what = difference(self._forms[graph.call.form], self._forms[call.event.form])
            self._report("graph-key-too-loose", event.at, graph.began, Access(f"replay with {what}", event.at))
        return updated

    def _take_arguments(
        self, graph: HpuGraph, event: ev.Graph, call: _WrappedCall | None, replay: Access
    ) -> list[Buffer]:
        """A replay either gets the address of an argument, or the wrapper copies it into the captured one."""
        updated, pairs, is_loose = [], set(), False
        copies: dict[Buffer, _Copies] = {}
        numbers = call.event.arguments if call else event.tensors
        arguments = zip(zip_longest(graph.inputs, numbers), chain(event.tensors, repeat(0)), strict=False)
        for (captured, number), patched in sorted(arguments, key=lambda item: item[1] != 0):  # The copies come first.
            if captured is None or not number:
                continue
            old, new = captured.buffer, self._tensors[number].buffer
            if old in graph.reads or old in graph.returned:
                if graph.runs or old is not new:  # Otherwise the capture has just used it.
                    self._use(number, replay)
                pairs.add((old, new, captured.geometry if not captured.whole else 0))
                is_loose |= not patched and old is not new and new in graph.updates  # Its copy misses that update.
            if old in graph.updates:
                updated.append(new if patched else old)
                self._spoil_copies(new, graph.updates[old])
            if old is new or call is None:
                continue
            (call.patched if patched else call.replaced).add(old)
            if not patched:
                self._spoil(old, "graph-input-overwritten", graph.began.at, replay, self._maker.get(old))
                if old in graph.returned:
                    copies.setdefault(new, _Copies(graph, graph.runs + 1, [new])).buffers.append(old)
                if old in graph.updates:
                    lost = graph.updates[old]
                    self._spoil(new, "graph-update-lost", lost.at, lost, self._maker.get(new))
        olds, news = {(old, part) for old, _, part in pairs}, {(new, part) for _, new, part in pairs}
        if is_loose or len(olds) < len(pairs) or (updated and len(news) < len(pairs)):
            self._report_sharing(graph, event.at)
        self._copies.update({buffer: group for group in copies.values() for buffer in group.buffers})
        return updated

    def _report_sharing(self, graph: HpuGraph, at: ev.At) -> None:
        what = "replay with arguments that share their memory in another way"
        self._report("graph-key-too-loose", at, graph.began, Access(what, at))

    def _check_reads(self, graph: HpuGraph, arguments: list[Tensor | None], replay: Access) -> None:
        """Of what the graph reads without being given it."""
        changes, self._changes = self._changes, []
        suspects, graph.suspects = graph.suspects, set()
        given = {old.buffer: new for old, new in zip_longest(graph.inputs, arguments) if old}
        for buffer in suspects - given.keys():
            replacement, read = self._replacements.get(buffer), graph.reads[buffer]
            if not buffer.holders and self._knows_inputs and (graph.call or replacement):
                later = replacement or Access("replay after the program dropped that tensor", replay.at)
                self._report("graph-input-replaced", later.at, read, later)
            elif spoil := self._spoil_of(buffer):
                self._report(spoil.rule, spoil.at, spoil.cause, read)
        rebound = {change.old for change in changes if isinstance(change, ev.Changed)}
        for tensor in (self._tensors[number] for number in graph.reached - rebound if number in self._tensors):
            if tensor.buffer in graph.reads and (given.get(tensor.buffer) or tensor).buffer is not tensor.buffer:
                self._report_sharing(graph, replay.at)
        for change in changes:
            if isinstance(change, ev.Unassigned):
                if change.holds != change.captured:
                    self._results[change.holds] = _Result(graph, -1, replay.at, "graph-update-lost")
                continue
            later = Access(f"replay after {change.what}", replay.at)
            old, new = graph.touched.get(change.old) or self._tensors.get(change.old), self._tensors.get(change.new)
            if not change.old:
                self._report("graph-host-value", change.at, Access("the captured use", change.at), later)
            elif old and old.buffer in graph.reads:
                if not (new and new.is_same(given.get(old.buffer) or old)):
                    self._report("graph-input-replaced", replay.at, graph.reads[old.buffer], later)
                elif old.buffer not in given:
                    self._use(change.new, replay)

    def _spoil_copies(self, written: Buffer, write: Access) -> None:
        """Without the graph they would be one tensor, and all see this write."""
        if (copies := self._copies.get(written)) and copies.run == copies.graph.runs:
            for buffer in copies.buffers:
                if buffer is not written:
                    self._spoil(buffer, "graph-update-lost", write.at, write, self._maker.get(buffer))

    def _spoil(self, buffer: Buffer, rule: str, at: ev.At, cause: Access, maker: HpuGraph | None) -> None:
        self._spoiled[buffer] = _Spoil(rule, at, cause, maker, maker.runs if maker else 0)
        self._suspect(buffer)

    def _spoil_of(self, buffer: Buffer) -> _Spoil | None:
        spoil = self._spoiled.get(buffer)
        return spoil if spoil is not None and (spoil.maker is None or spoil.maker.runs == spoil.runs) else None

    def _suspect(self, buffer: Buffer) -> None:
        for graph in self._readers.get(buffer, ()):
            graph.suspects.add(buffer)
