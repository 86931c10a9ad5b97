"""Launches of each blocking collective with its producers pending: without a mark_step before it, and with one."""

import sys

import pytest
import torch
import torch.distributed as dist

from tests.emulator.support import Cases, every_rank, launches_of, mark_step, pending, ready, same, total

FP8 = torch.float8_e4m3fn
lazy = Cases(2)
direct = Cases(2, PT_HPU_ENABLE_LAZY_COLLECTIVES="false")
eager = Cases(2, PT_HPU_LAZY_MODE="0")


def operand(shape, dtype, view):
    tensor = pending(*shape, dtype=dtype)
    return tensor.view(shape) if view else tensor


def empty(shape, dtype, view=False):
    tensor = torch.empty(shape, dtype=dtype, device="hpu")
    return tensor.view(shape) if view else tensor


def all_reduce(dtype=torch.float32, view=False):
    x = operand((4, 6), dtype, view)
    return lambda: dist.all_reduce(x), [x], [total(4, 6, dtype=dtype)]


def all_reduce_strided():
    x = pending(4, 6)
    column, expected = x[:, 1], every_rank(4, 6)[dist.get_rank()]
    expected[:, 1] = total(4, 6)[:, 1]
    return lambda: dist.all_reduce(column), [x], [expected]


def all_gather(dtype=torch.float32, view=False, output_view=False, width=6):
    x, out = operand((3, width), dtype, view), empty((6, width), dtype, output_view)
    return lambda: dist.all_gather_into_tensor(out, x), [out], [torch.cat(every_rank(3, width, dtype=dtype))]


def all_gather_list():
    x, outs = pending(4, 6), [empty((4, 6), torch.float32) for _ in range(2)]
    return lambda: dist.all_gather(outs, x), outs, every_rank(4, 6)


def reduce_scatter(view=False):
    x, out = operand((4, 6), torch.float32, view), empty((2, 6), torch.float32)
    return lambda: dist.reduce_scatter_tensor(out, x), [out], [total(4, 6).chunk(2)[dist.get_rank()]]


def reduce_scatter_list(dtype=torch.float32):
    xs, out = [pending(size, 6, dtype=dtype)[:2].clone() for size in (2, 3)], empty((2, 6), dtype)
    return lambda: dist.reduce_scatter(out, xs), [out], [total(2 + dist.get_rank(), 6, dtype=dtype)[:2]]


def all_to_all(dtype=torch.float32, view=False):
    x, out = operand((4, 6), dtype, view), empty((4, 6), dtype)
    expected = torch.cat([sent.chunk(2)[dist.get_rank()] for sent in every_rank(4, 6)]).to(dtype)
    return lambda: dist.all_to_all_single(out, x), [out], [expected]


def broadcast(dtype=torch.float32, width=6):
    x = pending(3, width, dtype=dtype)
    return lambda: dist.broadcast(x, 1), [x], [every_rank(3, width, dtype=dtype)[1]]


def transfer():
    x = pending(4, 6)
    return lambda: dist.recv(x, 0) if dist.get_rank() else dist.send(x, 1), [x], [every_rank(4, 6)[0]]


def barrier():
    x = pending(4, 6)
    return dist.barrier, [x], [every_rank(4, 6)[dist.get_rank()]]


# name: (builder, its options, launches without and with the mark, for lazy collectives and for the direct group)
TABLE = {
    "all_reduce": (all_reduce, {}, (1, 2), (1, 1)),
    "all_reduce bf16": (all_reduce, {"dtype": torch.bfloat16}, (1, 2), (1, 1)),
    "all_reduce view": (all_reduce, {"view": True}, (3, 3), (1, 1)),
    "all_reduce strided": (all_reduce_strided, {}, (3, 3), (2, 2)),
    "all_reduce fp16": (all_reduce, {"dtype": torch.float16}, (2, 3), (1, 2)),
    "all_reduce int64": (all_reduce, {"dtype": torch.int64}, (2, 3), (1, 2)),
    "all_reduce fp8": (all_reduce, {"dtype": FP8}, (2, 3), (1, 2)),
    "all_reduce int8 view": (all_reduce, {"dtype": torch.int8, "view": True}, (2, 3), (1, 2)),
    "all_gather": (all_gather, {}, (1, 2), (1, 1)),
    "all_gather fp8": (all_gather, {"dtype": FP8}, (1, 2), (1, 1)),
    "all_gather view input": (all_gather, {"view": True}, (2, 2), (1, 1)),
    "all_gather view output": (all_gather, {"output_view": True}, (2, 3), (1, 1)),
    "all_gather odd bytes": (all_gather, {"dtype": torch.bool, "width": 5}, (3, 3), (2, 2)),
    "all_gather list": (all_gather_list, {}, (2, 3), (1, 1)),
    "reduce_scatter": (reduce_scatter, {}, (1, 2), (1, 1)),
    "reduce_scatter view": (reduce_scatter, {"view": True}, (1, 2), (1, 1)),
    "reduce_scatter list": (reduce_scatter_list, {}, (1, 2), (1, 2)),
    "reduce_scatter list cast": (reduce_scatter_list, {"dtype": torch.int32}, (2, 3), (1, 2)),
    "all_to_all": (all_to_all, {}, (1, 2), (1, 1)),
    "all_to_all int64": (all_to_all, {"dtype": torch.int64}, (1, 2), (1, 1)),
    "all_to_all fp8": (all_to_all, {"dtype": FP8}, (1, 2), (1, 1)),
    "all_to_all view": (all_to_all, {"view": True}, (2, 2), (1, 1)),
    "all_to_all cast": (all_to_all, {"dtype": torch.float16}, (2, 3), (1, 2)),
    "broadcast": (broadcast, {}, (1, 2), (1, 1)),
    "broadcast odd bytes": (broadcast, {"dtype": torch.uint8, "width": 5}, (2, 2), (1, 1)),
    "send and recv": (transfer, {}, None, (1, 1)),
    "barrier": (barrier, {}, (1, 1), (0, 1)),
}


def measure(builder, options):
    counts = []
    for marked in (False, True):
        mark_step()
        call, outputs, expected = builder(**options)
        counts.append(launches_of(lambda: (marked and mark_step(), call())))  # noqa: B023
        assert all(map(same, outputs, expected))
    return tuple(counts)


@lazy.each(TABLE)
def lazy_row(builder, options, counts, _):
    sender_or_receiver = [(2, 2), (1, 2)][dist.get_rank()]
    assert measure(builder, options) == (counts or sender_or_receiver)


@direct.each(TABLE)
def direct_row(builder, options, _, counts):
    assert measure(builder, options) == counts


@eager.each(TABLE)
def eager_row(builder, options, *_):
    unmarked, marked = measure(builder, options)
    assert unmarked == marked


@lazy.add
def the_flag_sticks_to_a_view():
    x = pending(4, 6)
    view = x.view(-1)
    dist.all_reduce(view)
    assert launches_of(lambda: [view + 1, view + 2, view + 3, mark_step()]) == 3
    assert launches_of(lambda: [x + 1, x + 2, x + 3, mark_step()]) == 1


@lazy.each({"once": (1, 1), "twice": (2, 3)})
def the_flag_sticks_to_a_base_written_twice_through_views(writes, expected):
    x = pending(4, 6)
    for row in range(writes):
        x[row] = ready(6)
    dist.all_reduce(x)
    assert launches_of(lambda: [x + 1, x + 2, x + 3, mark_step()]) == expected


@lazy.add
def independent_collectives_share_a_launch():
    a, b = pending(4), pending(5)
    assert launches_of(lambda: [dist.all_reduce(a, async_op=True), dist.all_reduce(b)]) == 1
    assert same(a, total(4)) and same(b, total(5))


@lazy.add
def dependent_collectives_step_between():
    a = pending(4)
    assert launches_of(lambda: [dist.all_reduce(a, async_op=True), dist.all_reduce(a)]) == 2
    assert same(a, 2 * total(4))


@lazy.add
def reduce_scatter_takes_a_flagged_input_without_a_step():
    a, out = pending(4), empty((2,), torch.float32)
    assert launches_of(lambda: [dist.all_reduce(a, async_op=True), dist.reduce_scatter_tensor(out, a)]) == 1
    assert same(out, 2 * total(4).chunk(2)[dist.get_rank()])


@lazy.add
def a_lazy_work_claims_to_be_complete_and_makes_no_step():
    work = dist.all_reduce(pending(4), async_op=True)
    assert launches_of(lambda: (work.is_completed(), work.get_future().wait())) == 0
    assert work.is_completed()
    assert launches_of(work.wait) == 1


@pytest.mark.parametrize(("cases", "name"), [(cases, name) for cases in (lazy, direct, eager) for name in cases])
def test_on_ranks(cases, name):
    cases.check(sys.modules[__name__], name)
