"""Finds the accesses of one rank that give a wrong value or a hang as the program stands."""

from collections.abc import Iterable
from typing import NamedTuple

from hpu_tp import kinds
from hpu_tp.analysis import events as ev
from hpu_tp.analysis import wire
from hpu_tp.analysis.graph_hazards import GRAPH_HAZARDS, GraphHazards
from hpu_tp.analysis.lazy_graph import Break, LazyGraph, Queued
from hpu_tp.analysis.memory import Access, Buffer, Op, Toucher, access, ops_that_run
from hpu_tp.analysis.rules import pending_reader

HAZARDS = {
    "racing-reader": "Under signal-from-graph the collective may overwrite a tensor that a pending op still reads. "
    "Call mark_step before the collective.",
    "scrambled-operand": "The operand may be stored permuted, and would arrive scrambled. "
    "Use hpu_tp.Communicator, or flatten it first.",
    "dropped-collective": "The output and the Work were dropped before any break, so this rank never runs the "
    "collective and the others hang. Wait for it.",
    "unflushed-collective": "The collective is still pending when this rank waits on the host or ends, so the "
    "others hang. Wait for it first.",
    "missing-wait": "The result is used without a wait. The lazy group breaks the graph for you, so no launch "
    "is saved, and the other groups race. Wait first.",
    "stale-read": "A read through an older view, before the wait, gives the old values. Wait first.",
    "write-before-wait": "This write runs before the pending collective, not after it. Wait first.",
    "input-overwritten": "The next launch may overwrite the input while the collective still reads it. "
    "Use the output first, or write to another tensor.",
    "ranks-disagree": "The ranks of a group issue different collectives, which hangs or mixes up their data. "
    "Make every rank issue the same ones, in the same order and with the same sizes.",
    "integer-sum": "The bridge sums integers as fp32, which rounds above 2^24. Use hpu_tp.Communicator.",
    "reduced-twice": "The tensor already holds this group's sum, so it is multiplied by the group's size. "
    "Delete one of the two reductions.",
    **GRAPH_HAZARDS,
}
RACES = ("racing-reader", "input-overwritten")
"""Whether these do harm depends on all that is launched around them."""


class Hazard(NamedTuple):
    """`at` is the line to change; `conflict` holds the earlier access and the later one.

    `is_certain` tells a sure harm from one that an earlier break may happen to hide.
    """

    rule: str
    at: ev.At
    conflict: tuple[Access, ...]
    is_certain: bool = False


class Hazards:
    """Sees each event just before the graph does. `position` is set by the caller, and tells occurrences apart."""

    def __init__(self, trace: ev.Trace, graph: LazyGraph) -> None:
        self.found: dict[tuple[str, int], Hazard] = {}
        self.position = 0
        self._graph = graph
        self.hpu_graphs = GraphHazards(trace, graph.tensors, self._report)
        self._unwaited: dict[Buffer, Queued] = {}
        self._still_read: dict[Buffer, Queued] = {}
        self._overwrites: list[tuple[int, Queued, ev.Compute]] = []
        self._in_flight_inputs: dict[Buffer, Queued] = {}
        self._unread: set[Buffer] = set()  # Outputs of launched collectives that the device has not read.
        self._spoiled: dict[Buffer, tuple[int, Hazard]] = {}  # Harmless unless something reads them after all.
        self._captured: list[Queued] = []
        self._left_running: dict[int, list[Queued]] = {}  # By each run of an HPU graph.
        self._captured_writer: dict[Buffer, Toucher] = {}
        self._last_work = self._last_work_before_replay = 0

    def _report(self, rule: str, at: ev.At, *conflict: Access, position: int | None = None) -> None:
        self.found.setdefault((rule, self.position if position is None else position), Hazard(rule, at, conflict))

    def before_compute(self, event: ev.Compute) -> None:
        if self.hpu_graphs.graphs:
            self.hpu_graphs.before_use(event, event.reads + event.listed, event.writes)
        if self._graph.copies_to_itself(event):
            return
        if self._graph.queued:
            self._check_against_queued(event)
        for tensor in event.writes:
            buffer = self._graph.tensors[tensor].buffer
            if buffer in self._still_read:
                self._overwrites.append((self.position, self._still_read.pop(buffer), event))

    def _check_against_queued(self, event: ev.Compute) -> None:
        graph = self._graph
        guarded = graph.is_guarded(event)
        for tensor in event.reads + event.listed + event.writes:
            buffer, writes = graph.tensors[tensor].buffer, tensor in event.writes
            queued = self._unwaited.get(buffer)
            if queued is not None:
                rule = "missing-wait" if guarded else "write-before-wait" if writes else "stale-read"
                self._report(rule, event.at, access(queued.event), access(event))
            elif writes and buffer in self._in_flight_inputs:
                queued = self._in_flight_inputs[buffer]
                if guarded:
                    self._overwrites.append((self.position, queued, event))
                else:
                    self._report("write-before-wait", event.at, access(queued.event), access(event))

    def before_collective(self, event: ev.Collective) -> None:
        graph = self._graph
        if not event.on_device or event.kind == kinds.BARRIER:
            self.before_leaving(access(event))
            return
        self._last_work = event.work
        self.hpu_graphs.before_use(event, event.inputs, event.outputs)
        cast = wire.is_cast(event, graph.stack)
        if event.sums and cast and event.dtype in ("int32", "int64"):
            self._report("integer-sum", event.at, access(event))
        for tensor_id in event.inputs:
            self._check_input(event, tensor_id, cast)
        if graph.stack.group == "lazy" and graph.stack.signal_from_graph and not cast:
            self._check_races(event)

    def _check_input(self, event: ev.Collective, tensor_id: ev.TensorId, cast: bool) -> None:
        graph = self._graph
        tensor = graph.tensors[tensor_id]
        buffer = tensor.buffer
        earlier = buffer.writer
        if isinstance(earlier, ev.Collective) and earlier.work <= self._last_work_before_replay:
            earlier = self._captured_writer.get(buffer, earlier)
        if event.kind == kinds.ALL_REDUCE and event.sums and isinstance(earlier, ev.Collective):
            covered = tensor_id in earlier.outputs or (earlier.nbytes == event.nbytes and tensor.whole)
            if earlier.kind == kinds.ALL_REDUCE and earlier.group == event.group and covered and len(event.ranks) > 1:
                self._report("reduced-twice", event.at, access(earlier), access(event))
        is_raw = len(event.shape) > 2 if tensor.parent is None else tensor.is_sent_in_place(event) and not cast
        if buffer.permuted_by and buffer.permuted_by.at and is_raw:
            # A sum of equally permuted tensors is right, as long as an earlier launch recorded the permutation.
            unrecorded = graph.stack.group == "lazy" and (cast or buffer.born_epoch == graph.epoch)
            if unrecorded or event.kind != kinds.ALL_REDUCE:
                hazard = Hazard("scrambled-operand", event.at, (buffer.permuted_by, access(event)), unrecorded)
                self.found[hazard.rule, self.position] = hazard

    def _check_races(self, event: ev.Collective) -> None:
        graph = self._graph
        inputs = [graph.tensors[tensor] for tensor in event.inputs]
        if any(tensor.buffer in graph.pending and tensor.parent is None for tensor in inputs):
            for output in (graph.tensors[tensor] for tensor in event.outputs):
                reader = pending_reader(graph, output, access(event))
                if reader is not None and output.parent is None:
                    self._report("racing-reader", event.at, reader, access(event))

    def after_collective(self, event: ev.Collective) -> None:
        if self._graph.queued and self._graph.queued[-1].event is event:
            queued = self._graph.queued[-1]
            self._unwaited.update(dict.fromkeys(queued.outputs, queued))
            self._in_flight_inputs.update(dict.fromkeys(queued.inputs, queued))

    def before_sync(self, event: ev.Sync) -> None:
        if event.tensor is not None:
            reads, writes = ((), (event.tensor,)) if event.cause == "upload" else ((event.tensor,), ())
            self.hpu_graphs.before_use(event, reads, writes)
        if event.cause == "upload" and event.tensor is not None:
            buffer = self._graph.tensors[event.tensor].buffer
            if buffer in self._in_flight_inputs and buffer not in self._graph.pending:
                self._report("write-before-wait", event.at, access(self._in_flight_inputs[buffer].event), access(event))

    def after_sync(self, event: ev.Sync) -> None:
        if event.cause == "synchronize":
            self._still_read.clear()
        elif event.tensor is not None and event.cause != "upload":
            buffer = self._graph.tensors[event.tensor].buffer
            buffer.reader = ev.Compute(event.cause, (), (), (), (), event.at)
            self._note_read(buffer)

    def after_graph(self, event: ev.Graph) -> None:
        updated = self.hpu_graphs.follow(event)
        if event.action == "capture_begin":
            self._captured = []
        elif event.action == "capture_end":
            self._left_running[event.graph] = [one for one in self._captured if self._unread.issuperset(one.outputs)]
        elif event.graph in self._left_running:
            self._last_work_before_replay = self._last_work
            self._check_replayed_writes(event, updated)
            for queued in self._left_running[event.graph]:
                self._note_running(queued)
                for output in queued.outputs:
                    output.reader = None

    def _check_replayed_writes(self, event: ev.Graph, arguments: Iterable[Buffer]) -> None:
        updates = self.hpu_graphs.graphs[event.graph].updates
        for buffer in (self._still_read.keys() & updates.keys()) | (self._still_read.keys() & arguments):
            queued = self._still_read.pop(buffer)
            if self._unread.issuperset(queued.outputs) and queued not in self._left_running[event.graph]:
                self._report("input-overwritten", event.at, access(queued.event), Access("replay", event.at))

    def before_leaving(self, *rendezvous: Access) -> None:
        """The rank stops feeding the device: to wait for the others on the host, or for good."""
        for queued in self._graph.queued[:1]:
            rule = "unflushed-collective" if _is_held(queued) else "dropped-collective"
            self._report(rule, queued.event.at, access(queued.event), *rendezvous)

    def at_break(self, done: Break, ops: list[Op]) -> None:
        if self._unread:
            for output in self._unread.intersection(one.buffer for op in ops_that_run(ops) for one in op.operands):
                self._note_read(output)
        if self.hpu_graphs.capturing is not None:
            self._captured += done.collectives
            self._captured_writer.update({one: op.event for op in ops for one in op.outputs if one.holders})
        for position, queued, write in self._overwrites:
            self._check_overwrite(position, queued, write)
        self._overwrites.clear()
        for queued in done.collectives:
            if not _is_held(queued):
                self._report("dropped-collective", queued.event.at, access(queued.event), position=-queued.event.work)
            self._note_running(queued)
        self._unwaited.clear()
        self._in_flight_inputs.clear()

    def _note_running(self, queued: Queued) -> None:
        if only_read := set(queued.inputs).difference(queued.outputs):
            self._still_read.update(dict.fromkeys(only_read, queued))
            self._unread.update(queued.outputs)

    def _check_overwrite(self, position: int, queued: Queued, write: ev.Compute) -> None:
        """A launch waits for the collective only if it, or an earlier one, reads the output."""
        hazard = Hazard("input-overwritten", write.at, (access(queued.event), access(write)))
        if all(output.reader is None for output in queued.outputs):
            self.found[hazard.rule, position] = hazard
        elif self._unread.issuperset(queued.outputs):
            self._spoiled.update(dict.fromkeys(queued.outputs, (position, hazard)))

    def _note_read(self, output: Buffer) -> None:
        self._unread.discard(output)
        if output in self._spoiled:
            position, hazard = self._spoiled.pop(output)
            self.found[hazard.rule, position] = hazard


def _is_held(queued: Queued) -> bool:
    return any(output.holders for output in queued.outputs)
