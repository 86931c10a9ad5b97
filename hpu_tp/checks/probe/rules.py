"""Each rule that removes a break, on the pattern that it covers and with the treatment that it prescribes."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from hpu_tp.analysis.events import Stack
from hpu_tp.analysis.rules import RULES
from hpu_tp.checks.probe import patterns
from hpu_tp.checks.probe.cases import Experiment, Heading, Seen
from hpu_tp.checks.probe.patterns import Pattern, run_pattern
from hpu_tp.checks.probe.tools import compare, isolated, unguarded, values

PATTERNS: dict[str, dict[str, Pattern]] = {
    "nothing-pending": {"after a break": patterns.flushed},
    "same-break": {"view": patterns.whole_view},
    "clean-operand": {
        "product": patterns.fresh_product,
        "linear, then add": patterns.fresh_elementwise,
        "computed earlier": patterns.computed,
    },
    "ordered-reader": {"pending reader": patterns.earlier_reader},
    "view-operand": {"whole": patterns.whole_view, "strided": patterns.strided_view},
    "unseen-operand": {"an input": patterns.given},
    "permuted-operand": {"convolution": patterns.convolved},
    "other-reader": {"pending reader": patterns.earlier_reader},
    "in-place-producer": {
        "masked_fill_": patterns.masked,
        "a chain": patterns.masked_and_overwritten,
        "through a view": patterns.written_through_view,
    },
    "identity-producer": {"clone": patterns.cloned},
    "converted-operand": {"int8": patterns.narrow_integers},
}
_RULE_OF_GROUP = {"eager": "not-lazy", "direct": "direct-group"}


def experiments(stack: Stack) -> Iterator[Experiment]:
    if rule := _RULE_OF_GROUP.get(stack.group):
        yield _heading(rule, "product"), partial(run_pattern, patterns.fresh_product, unguarded, replays=False)
        return
    for rule, examples in PATTERNS.items():
        reduce = unguarded if RULES[rule].verdict == "drop" else isolated
        for name, pattern in examples.items():
            if not (rule == "ordered-reader" and stack.signal_from_graph):
                yield _heading(rule, name), partial(run_pattern, pattern, reduce)
    yield _heading("same-break", "unfinished result"), partial(run_pattern, patterns.fresh_product, _twice)
    yield _heading("custom-producer", "mixture_of_experts"), _custom_producer


def _heading(rule: str, name: str) -> Heading:
    return Heading("rules", f"{rule}: {name}", rules=(rule,))


def _twice(x: Tensor) -> Tensor:
    work = dist.all_reduce(x, async_op=True)
    dist.all_reduce(x, dist.ReduceOp.MAX)
    work.wait()
    return x


def _custom_producer() -> Seen:
    """The kernel is first tried alone, on the same data everywhere. A release or a device may lack it."""
    x = values(0)
    try:
        works = compare(patterns.experts(x.to("hpu"), lambda y: y), patterns.experts(x, lambda y: y)).ok
    except (AttributeError, RuntimeError):
        works = False
    if not works:
        return Seen("no such kernel", skipped=True)
    return run_pattern(patterns.experts, isolated, dtype=torch.float32)
