"""The rules that decide whether a break may go, for `analyze` and for `auto`. docs/rules.md has a row for each.

A new rule about an operand is one function here, under `_operand_rule`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hpu_tp.analysis import ops
from hpu_tp.analysis.events import Compute
from hpu_tp.analysis.lazy_graph import LazyGraph
from hpu_tp.analysis.memory import Access, Tensor, access
from hpu_tp.analysis.verdicts import Grade, Verdict


class Rule(NamedTuple):
    verdict: Verdict
    grade: Grade
    reason: str


RULES: dict[str, Rule] = {
    "not-lazy": Rule("drop", "read", "Outside lazy mode mark_step does nothing."),
    "nothing-pending": Rule("drop", "read", "Nothing is pending, so this break launches nothing."),
    "direct-group": Rule("drop", "read", "Without lazy collectives, the collective makes the same break itself."),
    "same-break": Rule("drop", "read", "The bridge makes this break itself, for a view or an unfinished result."),
    "ordered-reader": Rule(
        "drop", "inferred", "A pending op reads the operand, but runs first as long as signal-from-graph stays off."
    ),
    "clean-operand": Rule(
        "drop", "inferred", "The operand is already computed, or is a fresh result that nothing else reads."
    ),
    "converted-operand": Rule(
        "isolate", "read", "The bridge casts or pads this dtype, and breaks the graph to convert it back."
    ),
    "not-a-guard": Rule(
        "keep", "inferred", "It launches work and guards no collective: it may be for memory, compile time or numerics."
    ),
    "flushes-collective": Rule("keep", "inferred", "It launches a collective that nothing has waited for."),
    "stage-submission": Rule(
        "keep", "read", "After a data-dependent shape the bridge breaks ever more often, until an explicit mark_step."
    ),
    "unexamined-collective": Rule("keep", "inferred", "No rule covers this kind of collective."),
    "too-large": Rule("keep", "inferred", "The operand needs isolating, and that copy would cost more than the break."),
    "used-before-wait": Rule("keep", "inferred", "The operand needs isolating, but is used before the wait."),
    "exposes-hazard": Rule("keep", "inferred", "Without it, a later access would conflict with a collective."),
    "hides-race": Rule("keep", "inferred", "Any break may be hiding this race. Fix that, and analyze again."),
    "trace-gap": Rule("keep", "inferred", "The trace misses device work in this step, which the break may guard."),
}


class Judgement(NamedTuple):
    """`conflict` holds the earlier access and the later one, where there are two. A probe may distrust `rule`."""

    rule: str
    conflict: tuple[Access, ...] = ()
    distrusted: bool = False

    @property
    def verdict(self) -> Verdict:
        return "keep" if self.distrusted else RULES[self.rule].verdict


OperandRule = Callable[[LazyGraph, Tensor, Access], Access | None]
"""Gives the earlier access that conflicts with a use of the tensor, if there is one."""

OPERAND_RULES: dict[str, OperandRule] = {}


def _operand_rule(name: str, grade: Grade, reason: str) -> Callable[[OperandRule], OperandRule]:
    """An operand that breaks the rule needs isolating. The first one that it breaks is reported."""
    RULES[name] = Rule("isolate", grade, reason)
    return lambda check: OPERAND_RULES.setdefault(name, check)


@_operand_rule(
    "view-operand", "read", "The operand is a view, so the bridge breaks the graph before and after the collective."
)
def _view(graph: LazyGraph, tensor: Tensor, use: Access) -> Access | None:
    if tensor.parent is None:
        return None
    return access(tensor.buffer.writer) if tensor.buffer.writer else Access("view", use.at)


@_operand_rule("unseen-operand", "inferred", "The operand was made before the recording began.")
def _unseen(graph: LazyGraph, tensor: Tensor, use: Access) -> Access | None:
    return Access("an op before the recording", use.at) if tensor.buffer.unseen else None


@_operand_rule(
    "permuted-operand",
    "inferred",
    "The operand may be stored with its dimensions permuted, and would arrive scrambled.",
)
def _permuted(graph: LazyGraph, tensor: Tensor, use: Access) -> Access | None:
    return tensor.buffer.permuted_by


@_operand_rule(
    "other-reader",
    "inferred",
    "A pending op reads what the collective overwrites, and they race under signal-from-graph.",
)
def pending_reader(graph: LazyGraph, tensor: Tensor, use: Access) -> Access | None:
    buffer = tensor.buffer
    return access(buffer.reader) if buffer.reader and buffer.read_epoch == graph.epoch else None


@_operand_rule("in-place-producer", "inferred", "The operand was written in place, and may not own its memory.")
def _written_in_place(graph: LazyGraph, tensor: Tensor, use: Access) -> Access | None:
    buffer = tensor.buffer
    return access(buffer.writer) if buffer in graph.pending and buffer.writer and buffer.written_in_place else None


@_operand_rule("identity-producer", "inferred", "The operand is a plain copy, and may share its source's memory.")
def _plain_copy(graph: LazyGraph, tensor: Tensor, use: Access) -> Access | None:
    producer = _pending_producer(graph, tensor)
    return producer if producer and producer.what in ops.IDENTITIES else None


@_operand_rule("custom-producer", "inferred", "The operand comes from a custom kernel, whose aliasing is unknown.")
def _custom_result(graph: LazyGraph, tensor: Tensor, use: Access) -> Access | None:
    producer = _pending_producer(graph, tensor)
    return producer if producer and ops.is_custom(producer.what) else None


def _pending_producer(graph: LazyGraph, tensor: Tensor) -> Access | None:
    writer = tensor.buffer.writer
    if tensor.buffer in graph.pending and isinstance(writer, Compute):
        return access(writer)
    return None


def judge_operands(
    graph: LazyGraph, operands: Sequence[Tensor], overwritten: Sequence[Tensor], use: Access
) -> Judgement | None:
    """None if all are clean. Another reader matters only to those that the collective overwrites."""
    for tensor in operands:
        for rule, check in OPERAND_RULES.items():
            if (check is not pending_reader or tensor in overwritten) and (earlier := check(graph, tensor, use)):
                return Judgement(rule, (earlier, use))
    return None


def judge_break(graph: LazyGraph, operands: Sequence[Tensor], overwritten: Sequence[Tensor], use: Access) -> Judgement:
    """The verdict on the break before the collective `use`, as far as it follows from what has happened so far."""
    if graph.staged_by is not None:
        return Judgement("stage-submission", (graph.staged_by, use))
    for tensor in operands:
        if tensor.buffer.queued_in is not None:  # Any other pending collective may share the launch.
            return Judgement("flushes-collective", (access(tensor.buffer.queued_in), use))
    return judge_operands(graph, operands, overwritten, use) or Judgement("clean-operand")
