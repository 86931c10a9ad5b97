"""Finds the accesses of one rank that give a wrong value or a hang as the program stands."""

from typing import NamedTuple

from hpu_tp.analysis import events as ev
from hpu_tp.analysis import wire
from hpu_tp.analysis.lazy_graph import Break, LazyGraph, Queued
from hpu_tp.analysis.memory import Access, Buffer, access
from hpu_tp.analysis.operands import pending_reader
from hpu_tp.analysis.unread_outputs import UnreadOutputs

HAZARDS = {
    "racing-reader": "H2: under signal-from-graph the collective may overwrite a tensor that a pending op still reads. "
    "Call mark_step before the collective.",
    "scrambled-operand": "H6: the operand may be stored permuted, and would arrive scrambled. "
    "Use hpu_tp.Communicator, or flatten it first.",
    "dropped-collective": "H8: the output and the Work were dropped before any break, so this rank never runs the "
    "collective and the others hang. Wait for it.",
    "unflushed-collective": "H9: the collective is still pending when this rank waits on the host or ends, so the "
    "others hang. Wait for it first.",
    "missing-wait": "H10: the result is used without a wait. The lazy group breaks the graph for you, so no launch "
    "is saved, and the other groups race. Wait first.",
    "stale-read": "H11: a read through an older view, before the wait, gives the old values. Wait first.",
    "write-before-wait": "H12: this write runs before the pending collective, not after it. Wait first.",
    "input-overwritten": "H15: the next launch may overwrite the input while the collective still reads it. "
    "Use the output first, or write to another tensor.",
    "ranks-disagree": "H16: the ranks of a group issue different collectives, which hangs or mixes up their data. "
    "Make every rank issue the same ones, in the same order and with the same sizes.",
    "host-read-in-capture": "A value read on the host during capture is meaningless in a dry run, and is never read "
    "again on replay. Move the read out of the graph.",
    "integer-sum": "The bridge sums integers as fp32, which rounds above 2^24. Use hpu_tp.Communicator.",
    "reduced-twice": "The tensor already holds this group's sum, so it is multiplied by the group's size. "
    "Delete one of the two reductions.",
}


class Hazard(NamedTuple):
    """`at` is the line to change; `conflict` holds the earlier access and the later one.

    `launches_between` is for a hazard that launches between the two may happen to hide.
    """

    rule: str
    at: ev.At
    conflict: tuple[Access, ...]
    launches_between: int = 0


class Hazards:
    """Sees each event just before the graph does. `position` is set by the caller, and tells occurrences apart."""

    def __init__(self, graph: LazyGraph) -> None:
        self.found: dict[tuple[str, int], Hazard] = {}
        self.position = 0
        self._graph = graph
        self._capturing = False
        self._launches = 0
        self._launched_in: dict[ev.WorkId, int] = {}
        self._unwaited: dict[Buffer, Queued] = {}
        self._still_read: dict[Buffer, Queued] = {}
        self._overwrites: list[tuple[int, Queued, ev.Compute]] = []
        self._in_flight_inputs: dict[Buffer, Queued] = {}
        self._unread = UnreadOutputs(graph)
        self._spoiled: dict[Buffer, tuple[int, Hazard]] = {}  # Harmless unless something reads them after all.

    def _report(self, rule: str, at: ev.At, *conflict: Access, position: int | None = None) -> None:
        self.found.setdefault((rule, self.position if position is None else position), Hazard(rule, at, conflict))

    def before_compute(self, event: ev.Compute) -> None:
        if self._graph.queued:
            self._check_against_queued(event)
        for tensor in event.writes:
            buffer = self._graph.tensors[tensor].buffer
            if buffer in self._still_read:
                self._overwrites.append((self.position, self._still_read.pop(buffer), event))

    def after_compute(self, event: ev.Compute) -> None:
        if self._unread.buffers:
            self._unread.follow(event.reads + event.listed + event.writes, event.results + event.writes)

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
        if not event.on_device or event.kind == "barrier":
            self._report_unflushed(access(event))
            return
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
        if event.kind == "all_reduce" and event.sums and isinstance(earlier, ev.Collective):
            covered = tensor_id in earlier.outputs or (earlier.nbytes == event.nbytes and tensor.whole)
            if earlier.kind == "all_reduce" and earlier.group == event.group and covered and len(event.ranks) > 1:
                self._report("reduced-twice", event.at, access(earlier), access(event))
        if buffer.permuted_by and buffer.permuted_by.at and tensor.parent is None and len(event.shape) > 2:
            # A sum of equally permuted tensors is right, as long as an earlier launch recorded the permutation.
            unrecorded = graph.stack.group == "lazy" and (cast or buffer.born_epoch == graph.epoch)
            if unrecorded or event.kind != "all_reduce":
                hazard = Hazard("scrambled-operand", event.at, (buffer.permuted_by, access(event)), int(not unrecorded))
                self.found[hazard.rule, self.position] = hazard

    def _check_races(self, event: ev.Collective) -> None:
        graph = self._graph
        inputs = [graph.tensors[tensor] for tensor in event.inputs]
        if any(tensor.buffer in graph.pending and tensor.parent is None for tensor in inputs):
            for output in (graph.tensors[tensor] for tensor in event.outputs):
                reader = pending_reader(graph, output, event.at)
                if reader is not None and output.parent is None:
                    self._report("racing-reader", event.at, reader, access(event))

    def after_collective(self, event: ev.Collective) -> None:
        self._unread.follow(event.inputs, event.outputs)
        if self._graph.queued and self._graph.queued[-1].event is event:
            queued = self._graph.queued[-1]
            self._unwaited.update(dict.fromkeys(queued.outputs, queued))
            self._in_flight_inputs.update(dict.fromkeys(queued.inputs, queued))

    def before_sync(self, event: ev.Sync) -> None:
        if self._capturing and event.cause in ev.HOST_READS:
            self._report("host-read-in-capture", event.at, access(event))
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

    def before_graph(self, event: ev.Graph) -> None:
        if event.action != "replay":
            self._capturing = event.action == "capture_begin"

    def at_end(self) -> None:
        self._report_unflushed(None)

    def _report_unflushed(self, rendezvous: Access | None) -> None:
        for queued in self._graph.queued[:1]:
            later = () if rendezvous is None else (rendezvous,)
            rule = "unflushed-collective" if _is_held(queued) else "dropped-collective"
            self._report(rule, queued.event.at, access(queued.event), *later)

    def at_break(self, done: Break) -> None:
        self._launches += done.launched
        self._launched_in.update({queued.event.work: self._launches for queued in done.collectives})
        for output in self._unread.read_by_launch():
            self._note_read(output)
        for position, queued, write in self._overwrites:
            self._check_overwrite(position, queued, write)
        self._overwrites.clear()
        for queued in done.collectives:
            if not _is_held(queued):
                self._report("dropped-collective", queued.event.at, access(queued.event), position=-queued.event.work)
            if only_read := [read for read in queued.inputs if read not in queued.outputs]:
                self._still_read.update(dict.fromkeys(only_read, queued))
                self._unread.buffers.update(queued.outputs)
        self._unwaited.clear()
        self._in_flight_inputs.clear()

    def _check_overwrite(self, position: int, queued: Queued, write: ev.Compute) -> None:
        """A launch waits for the collective only if it, or an earlier one, reads the output."""
        between = self._launches - self._launched_in[queued.event.work]
        hazard = Hazard("input-overwritten", write.at, (access(queued.event), access(write)), between)
        if all(output.reader is None for output in queued.outputs):
            self.found[hazard.rule, position] = hazard
        elif self._unread.buffers.issuperset(queued.outputs):
            self._spoiled.update(dict.fromkeys(queued.outputs, (position, hazard)))

    def _note_read(self, output: Buffer) -> None:
        self._unread.buffers.discard(output)
        if output in self._spoiled:
            position, hazard = self._spoiled.pop(output)
            self.found[hazard.rule, position] = hazard


def _is_held(queued: Queued) -> bool:
    return any(output.holders for output in queued.outputs)
