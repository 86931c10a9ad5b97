"""Whether a tensor may go into a collective in the same launch as the work that is pending."""

from collections.abc import Callable

from hpu_tp.analysis.events import At, Compute
from hpu_tp.analysis.lazy_graph import LazyGraph
from hpu_tp.analysis.memory import Access, Tensor, access
from hpu_tp.analysis.ops import OpKind, kind_of
from hpu_tp.analysis.rules import Judgement

Check = Callable[[LazyGraph, Tensor, At], Access | None]


def _view(graph: LazyGraph, tensor: Tensor, at: At) -> Access | None:
    if tensor.parent is None:
        return None
    return access(tensor.buffer.writer) if tensor.buffer.writer else Access("view", at)


def _unseen(graph: LazyGraph, tensor: Tensor, at: At) -> Access | None:
    return Access("an op before the recording", at) if tensor.buffer.unseen else None


def _permuted(graph: LazyGraph, tensor: Tensor, at: At) -> Access | None:
    return tensor.buffer.permuted_by


def pending_reader(graph: LazyGraph, tensor: Tensor, at: At) -> Access | None:
    buffer = tensor.buffer
    return access(buffer.reader) if buffer.reader and buffer.read_epoch == graph.epoch else None


def _written_in_place(graph: LazyGraph, tensor: Tensor, at: At) -> Access | None:
    buffer = tensor.buffer
    return access(buffer.writer) if buffer in graph.pending and buffer.writer and buffer.written_in_place else None


def _produced_by(kind: OpKind) -> Check:
    def check(graph: LazyGraph, tensor: Tensor, at: At) -> Access | None:
        writer = tensor.buffer.writer
        matches = tensor.buffer in graph.pending and isinstance(writer, Compute) and kind_of(writer.op) is kind
        return access(writer) if matches and writer else None

    return check


CHECKS: dict[str, Check] = {
    "view-operand": _view,
    "unseen-operand": _unseen,
    "permuted-operand": _permuted,
    "other-reader": pending_reader,
    "in-place-producer": _written_in_place,
    "identity-producer": _produced_by(OpKind.IDENTITY),
    "custom-producer": _produced_by(OpKind.CUSTOM),
}


def judge_operand(graph: LazyGraph, tensor: Tensor, use: Access, overwritten: bool) -> Judgement | None:
    """The first rule that the operand breaks, or None if it is clean."""
    for rule, check in CHECKS.items():
        if overwritten or rule != "other-reader":
            earlier = check(graph, tensor, use.at)
            if earlier is not None:
                return Judgement(rule, (earlier, use))
    return None
