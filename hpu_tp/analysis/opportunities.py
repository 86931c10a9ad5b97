"""Finds collectives that are right, but cost more than they need to."""

from collections.abc import Iterator

from hpu_tp import kinds
from hpu_tp.analysis import events as ev
from hpu_tp.analysis import ops
from hpu_tp.analysis.hazards import Hazard
from hpu_tp.analysis.lazy_graph import Break, LazyGraph, Queued
from hpu_tp.analysis.memory import access
from hpu_tp.kinds import KINDS

OPPORTUNITIES = {
    "share-launch": "This collective does not depend on the one before it, so one launch could carry both. "
    "Use all_reduce_many or all_gather_many.",
    "view-operand": "The operand is a view, which costs up to two more launches. Use hpu_tp.Communicator.",
    "needless-upcast": "The operand is widened just before it is sent. Send it as it was, and cast the result; "
    "a sum that needs the wider type is the exception.",
    "new-graph": "This call captures a new HPU graph after warm-up, which costs a whole run of its Python and keeps "
    "its memory. Pad the arguments to a few shapes, pass copies in place of slices, and warm those up.",
    "new-recipe": "This op needs a new recipe after warm-up, and the step waits for the compiler. "
    "Pad it to a few shapes, and warm those up.",
    "recompilation": "A guard failed after warm-up, and the step waits for Dynamo and the compiler. "
    "Keep what the guard tests constant, or warm this case up.",
}


def costly_operands(graph: LazyGraph, event: ev.Collective) -> Iterator[Hazard]:
    for tensor in (graph.tensors[tensor] for tensor in event.inputs):
        writer = tensor.buffer.writer
        # A flat view that a collective only reads costs nothing once the break before it is kept.
        costs_launch = event.inputs == event.outputs or (graph.has_work() and event.kind != kinds.REDUCE_SCATTER)
        if tensor.parent is not None and graph.stack.group == "lazy" and costs_launch:
            yield Hazard("view-operand", event.at, (access(event),))
        if isinstance(writer, ev.Compute) and writer.op == ops.UPCAST:
            yield Hazard("needless-upcast", event.at, (access(writer), access(event)))


def unshared_launches(breaks: list[Break]) -> Iterator[Hazard]:
    previous: Queued | None = None
    for done in breaks:
        if done.collectives:
            first = done.collectives[0]
            kind = first.event.kind
            if previous and previous.depth == first.depth and previous.event.kind == kind and KINDS[kind].groupable:
                yield Hazard("share-launch", first.event.at, (access(previous.event), access(first.event)))
            previous = done.collectives[-1]
