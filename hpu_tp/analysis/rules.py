"""The rules behind the verdicts, in plain words. docs/rules.md gives each an example and its evidence."""

from typing import Literal, NamedTuple

from hpu_tp.analysis.memory import Access

Verdict = Literal["drop", "isolate", "keep"]
Grade = Literal["read", "inferred", "verified"]
CAUTION: dict[Verdict, int] = {"drop": 0, "isolate": 1, "keep": 2}

CHANGES: dict[Verdict, str] = {
    "drop": "Delete this mark_step.",
    "isolate": "Replace this mark_step and its collective with hpu_tp.Communicator in auto mode, and use its result.",
    "keep": "Leave this mark_step.",
}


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
    "view-operand": Rule(
        "isolate", "read", "The operand is a view, so the bridge breaks the graph before and after the collective."
    ),
    "unseen-operand": Rule("isolate", "inferred", "The operand was made before the recording began."),
    "permuted-operand": Rule(
        "isolate", "inferred", "The operand may be stored with its dimensions permuted, and would arrive scrambled."
    ),
    "other-reader": Rule(
        "isolate",
        "inferred",
        "A pending op reads what the collective overwrites, and they race under signal-from-graph.",
    ),
    "in-place-producer": Rule("isolate", "inferred", "The operand was written in place, and may not own its memory."),
    "identity-producer": Rule("isolate", "inferred", "The operand is a plain copy, and may share its source's memory."),
    "custom-producer": Rule(
        "isolate", "inferred", "The operand comes from a custom kernel, whose aliasing is unknown."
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
}


class Judgement(NamedTuple):
    """`conflict` holds the earlier access and the later one, where there are two. A probe may distrust `rule`."""

    rule: str
    conflict: tuple[Access, ...] = ()
    distrusted: bool = False

    @property
    def verdict(self) -> Verdict:
        return "keep" if self.distrusted else RULES[self.rule].verdict
