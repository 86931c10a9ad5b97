"""The launches of each blocking collective whose operand is pending: without a mark_step before it, and with one.

The predictions are read from process_group_lazy_hccl.cpp and lazy_kernels.cpp in the bridge's source.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from hpu_tp import bridge
from hpu_tp.analysis.events import Stack
from hpu_tp.checks.probe import tools
from hpu_tp.checks.probe.cases import Experiment, Heading, Seen
from hpu_tp.checks.probe.tools import SHAPE, compare, every_rank, gather_buffer, own, pending, total
from hpu_tp.collectives.transport import all_gather_single, reduce_scatter_single


class Prepared(NamedTuple):
    call: Callable[[], object]
    results: list[Tensor]
    expected: list[Tensor]


class Row(NamedTuple):
    """`rule` is the one that would remove this mark. With `only_rank`, the other ranks' counts differ by design."""

    prepare: Callable[[], Prepared]
    predicted: tuple[int, int]
    rule: str | None = None
    only_rank: int | None = None


def table(stack: Stack) -> dict[str, Row]:
    clean, same = "clean-operand", "same-break"
    return {
        "all_reduce": Row(_all_reduce, (1, 2), clean),
        "all_reduce, bf16": Row(partial(_all_reduce, torch.bfloat16), (1, 2), clean),
        "all_reduce, fp16": Row(partial(_all_reduce, torch.float16), (1, 2) if stack.sums_fp16 else (2, 3)),
        "all_reduce, int32 through fp32": Row(partial(_all_reduce, torch.int32), (2, 3)),
        "all_reduce, view": Row(partial(_all_reduce, view=True), (3, 3), same),
        "all_reduce, nothing pending": Row(_nothing_pending, (1, 1), "nothing-pending"),
        "two all_reduces, one wait": Row(_two_all_reduces, (1, 2)),
        "all_reduce, work before its wait": Row(_work_before_wait, (1, 2)),
        "all_gather_into_tensor": Row(_all_gather, (1, 2), clean),
        "all_gather_into_tensor, view input": Row(partial(_all_gather, view=True), (2, 2), same),
        "all_gather_into_tensor, view output": Row(partial(_all_gather, output_view=True), (2, 3)),
        "all_gather of a list": Row(_all_gather_list, (2, 3), clean),
        "reduce_scatter_tensor": Row(_reduce_scatter, (1, 2), clean),
        "reduce_scatter_tensor, view input": Row(partial(_reduce_scatter, view=True), (1, 2)),
        "reduce_scatter of a list": Row(_reduce_scatter_list, (1, 2)),
        "reduce_scatter of a list, through fp32": Row(partial(_reduce_scatter_list, torch.int32), (2, 3)),
        "all_to_all_single": Row(_all_to_all, (1, 2), clean),
        "all_to_all_single, view input": Row(partial(_all_to_all, view=True), (2, 2), same),
        "all_to_all_single, through fp32": Row(partial(_all_to_all, torch.int8), (2, 3)),
        "broadcast": Row(_broadcast, (1, 2), clean),
        "send": Row(_transfer, (2, 2), only_rank=0),
        "recv": Row(_transfer, (1, 2), only_rank=1),
        "barrier": Row(_barrier, (1, 1)),
    }


def experiments(stack: Stack) -> Iterator[Experiment]:
    for name, row in table(stack).items():
        predicted, rules = "{}, {}".format(*row.predicted), (row.rule,) if row.rule else ()
        yield Heading("launches", name, predicted, rules=rules, setup="counting"), partial(_count, row)
    yield Heading("launches", "all_reduce, replayed", "1, 2", setup="counting"), _count_replays


def _count(row: Row) -> Seen:
    counts, outcomes = [], []
    for marked in (False, True):
        before = bridge.launches()
        call, results, expected = row.prepare()
        if marked:
            bridge.mark_step()
        call()
        counts.append(bridge.launches() - before)
        outcomes.append(compare(results, expected, ", with the mark" if marked else ", without the mark"))
    if wrong := [seen for seen in outcomes if not seen.ok]:
        return wrong[0]
    if row.only_rank not in (None, dist.get_rank()):
        return Seen("", spares_rules=True)
    # With right values, another count hurts a rule only if the rule says that the mark makes no difference.
    spares_rules = row.predicted[0] != row.predicted[1] or counts[0] == counts[1]
    return Seen("{}, {}".format(*counts), tuple(counts) == row.predicted, spares_rules=spares_rules)


def _count_replays() -> Seen:
    x, counts = own().to("hpu"), []
    for replay in (tools.graphed(lambda: tools.unguarded(x.neg())), tools.graphed(lambda: tools.guarded(x.neg()))):
        replay()
        before = bridge.launches()
        replay()
        counts.append(bridge.launches() - before)
    return Seen("{}, {}".format(*counts), counts == [1, 2])


def _viewed(x: Tensor, view: bool) -> Tensor:
    return x.view(x.shape) if view else x


def _parts() -> list[Tensor]:
    """What this rank gives to a scatter: one different part for every rank."""
    return [own().roll(part, 1) for part in range(dist.get_world_size())]


def _all_reduce(dtype: torch.dtype = torch.float32, view: bool = False) -> Prepared:
    x = pending(dtype)
    return Prepared(partial(dist.all_reduce, _viewed(x, view)), [x], [total()])


def _nothing_pending() -> Prepared:
    x = own().to("hpu")
    return Prepared(partial(dist.all_reduce, x), [x], [total()])


def _two_all_reduces() -> Prepared:
    x, y = pending(), pending() * 2
    return Prepared(lambda: (dist.all_reduce(x, async_op=True), dist.all_reduce(y)), [x, y], [total(), total() * 2])


def _work_before_wait() -> Prepared:
    x, other = pending(), own().to("hpu")

    def call() -> None:
        work = dist.all_reduce(x, async_op=True)
        other.mul_(2)
        work.wait()

    return Prepared(call, [x, other], [total(), own() * 2])


def _all_gather(view: bool = False, output_view: bool = False) -> Prepared:
    out = gather_buffer()
    call = partial(all_gather_single, _viewed(out, output_view), _viewed(pending(), view))
    return Prepared(call, [out], [torch.cat(every_rank())])


def _all_gather_list() -> Prepared:
    outs = [torch.empty(SHAPE, device="hpu") for _ in range(dist.get_world_size())]
    return Prepared(partial(dist.all_gather, outs, pending()), outs, every_rank())


def _reduce_scatter(view: bool = False) -> Prepared:
    out = torch.empty(SHAPE, device="hpu")
    call = partial(reduce_scatter_single, out, _viewed(pending(of=torch.cat(_parts())), view))
    return Prepared(call, [out], [total().roll(dist.get_rank(), 1)])


def _reduce_scatter_list(dtype: torch.dtype = torch.float32) -> Prepared:
    parts = [pending(dtype, part) for part in _parts()]
    out = torch.empty(SHAPE, dtype=dtype, device="hpu")
    return Prepared(partial(dist.reduce_scatter, out, parts), [out], [total().roll(dist.get_rank(), 1)])


def _all_to_all(dtype: torch.dtype = torch.float32, view: bool = False) -> Prepared:
    x = pending(dtype, torch.cat(_parts()))
    out = torch.empty(x.shape, dtype=dtype, device="hpu")
    expected = torch.cat([sent.roll(dist.get_rank(), 1) for sent in every_rank()])
    return Prepared(partial(dist.all_to_all_single, out, _viewed(x, view)), [out], [expected])


def _broadcast() -> Prepared:
    x = pending()
    return Prepared(partial(dist.broadcast, x, 1), [x], [every_rank()[1]])


def _transfer() -> Prepared:
    x, rank = pending(), dist.get_rank()
    calls: dict[int, Callable[[], object]] = {0: partial(dist.send, x, 1), 1: partial(dist.recv, x, 0)}
    return Prepared(calls.get(rank, lambda: None), [x], [every_rank()[0 if rank == 1 else rank]])


def _barrier() -> Prepared:
    return Prepared(dist.barrier, [pending()], [own()])
