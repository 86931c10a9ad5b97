"""Each hazard does harm on the emulator, and its cure removes that harm."""

import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from hpu_tp.errors import HpuTpError
from tests.emulator.support import Cases, every_rank, mark_step, pending, ready, same, total
from tests.ranks import run_on_ranks

plain = Cases(2)
signalled = Cases(2, PT_HPU_ENABLE_SFG="1")
cautious = Cases(
    2, PT_HPU_ENABLE_SYNAPSE_OUTPUT_PERMUTE="0", PT_HPU_LAZY_ACC_PAR_MODE="0", PT_ENABLE_HABANA_STREAMASYNC="0"
)


def own(*shape):
    return every_rank(*shape)[dist.get_rank()]


def earlier_reader(cured):
    x = pending(4)
    y = x * 2
    if cured:
        mark_step()
    dist.all_reduce(x)
    assert same(x, total(4))
    return same(y, own(4) * 2)


def materialised_operand(cured):
    x = ready(4)
    y = x * 2
    dist.all_reduce(x)
    return same(y, own(4) * 2)


def reduced_convolution(cured, finish=torch.relu):
    weight = torch.arange(6.0).view(3, 2, 1, 1)
    x = finish(F.conv2d(ready(1, 2, 2, 2), weight.to("hpu")))
    if cured:
        mark_step()
    dist.all_reduce(x)
    return same(x, sum(finish(F.conv2d(image, weight)) for image in every_rank(1, 2, 2, 2)))


def flattened_convolution(cured):
    return reduced_convolution(cured, lambda x: x.flatten() * 1)


def read_through_older_view(read):
    def program(cured):
        x = pending(2, 4)
        row = x[0]
        work = dist.all_reduce(x, async_op=True)
        if cured:
            work.wait()
        return same(read(row), total(2, 4)[0])

    return program


def read_after_two_view_writes(cured):
    x = torch.zeros(2, 4, device="hpu")
    x[0], x[1] = ready(2, 4)
    row = x[0]
    work = dist.all_reduce(x, async_op=True)
    if cured:
        work.wait()
    return same(row + 0, total(2, 4)[0])


def direct_consumer(cured):
    x = pending(4)
    dist.all_reduce(x, async_op=True)
    return same(x + 1, total(4) + 1)


def overwritten_operand(cured):
    x, z = pending(4), ready(4) + 1
    work = dist.all_reduce(x, async_op=True)
    if cured:
        work.wait()
    return same(x.copy_(z), own(4) + 1)


def overwritten_gather_input(cured, make=ready):
    x, out = make(4), torch.empty(8, device="hpu")
    work = dist.all_gather_into_tensor(out, x, async_op=True)
    if cured:
        work.wait()
        out.cpu()
    x.mul_(2)
    assert same(x, own(4) * 2)
    return same(out, torch.cat(every_rank(4)))


def overwritten_intermediate(cured):
    return overwritten_gather_input(cured, pending)


def input_reused_before_the_gather_ends(cured, send=lambda x: x):
    x, out = pending(4), torch.empty(8, device="hpu")
    dist.all_gather_into_tensor(out, send(x))
    if cured:
        out = out * 1
    x.add_(1)
    mark_step()
    return same(out, torch.cat(every_rank(4)))


def base_reused_before_the_gather_ends(cured):
    return input_reused_before_the_gather_ends(cured, lambda x: x.view(-1))


def gathered_view_of_a_convolution(cured):
    weight, out = torch.arange(6.0).view(3, 2, 1, 1), torch.empty(24, device="hpu")
    x = F.conv2d(ready(1, 2, 2, 2), weight.to("hpu")).flatten()
    dist.all_gather_into_tensor(out, x.clone() if cured else x)
    return same(out, torch.cat([F.conv2d(image, weight).flatten() for image in every_rank(1, 2, 2, 2)]))


def concatenated(row):
    return torch.cat([row, row])[:4]


def copied(row):
    return torch.empty_like(row).copy_(row)


# name: (program, whether it goes wrong by default, with signal-from-graph, and with the cautious flags)
PROGRAMS = {
    "H2 earlier reader": (earlier_reader, False, True, False),
    "H3 materialised operand": (materialised_operand, False, False, False),
    "H6 permuted": (reduced_convolution, True, True, False),
    "H6 flattened": (flattened_convolution, False, False, False),
    "H6 fused view": (gathered_view_of_a_convolution, True, True, False),
    "H10 direct consumer": (direct_consumer, False, False, False),
    "H11 guarded op": (read_through_older_view(lambda row: row + 0), False, False, False),
    "H11 cat": (read_through_older_view(concatenated), True, True, False),
    "H11 copy": (read_through_older_view(copied), True, True, False),
    "H11 superseded base": (read_after_two_view_writes, True, True, True),
    "H12 copy": (overwritten_operand, True, True, False),
    "H12 gather input": (overwritten_gather_input, True, True, True),
    "H12 intermediate": (overwritten_intermediate, False, False, False),
    "H15 input reused": (input_reused_before_the_gather_ends, True, True, False),
    "H15 fused view": (base_reused_before_the_gather_ends, True, True, False),
}


def goes_wrong_until_cured(program, harmful):
    assert program(cured=False) is not harmful
    assert program(cured=True)


for column, cases in enumerate((plain, signalled, cautious), start=1):
    cases.each({name: (row[0], row[column]) for name, row in PROGRAMS.items()})(goes_wrong_until_cured)


@pytest.mark.parametrize(("cases", "name"), [(cases, name) for cases in (plain, signalled, cautious) for name in cases])
def test_wrong_values(cases, name):
    cases.check(sys.modules[__name__], name)


def dropped_output(group, cured):
    out = torch.empty(8, device="hpu")
    work = dist.all_gather_into_tensor(out, ready(4), group, async_op=True)
    if dist.get_rank():
        del out
    if not cured:
        del work
    mark_step()


def never_flushed(group, cured):
    x = pending(1)
    work = dist.all_reduce(x, group=group, async_op=True)
    if cured:
        work.wait()
    if dist.get_rank() == 0:
        x.item()
    dist.barrier(group)


def empty_on_one_rank(group, cured):
    dist.all_reduce(ready(4 if cured or dist.get_rank() == 0 else 0), group=group)


def other_size(group, cured):
    dist.all_reduce(ready(4 if cured or dist.get_rank() == 0 else 50_000), group=group)


def failure_of(program):
    program(dist.new_group(), True)
    impatient = dist.new_group()
    impatient.set_timeout(timedelta(seconds=0.5))
    try:
        program(impatient, False)
        failure = None
    except HpuTpError as error:
        failure = str(error)
    dist.group.WORLD.get_group_store().set(f"done {dist.get_rank()}", "")
    dist.group.WORLD.get_group_store().wait(["done 0", "done 1"])
    return failure


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (dropped_output, "rank 0 waited in all_gather of 16 bytes for rank 1, which did not answer within"),
        (never_flushed, "rank 0 waited in all_reduce of 1 x torch.float32 (SUM) for rank 1"),
        (empty_on_one_rank, "rank 0 waited in all_reduce of 4 x torch.float32 (SUM) for rank 1"),
        (other_size, "rank 0 ran all_reduce of 4 x torch.float32 (SUM), but rank 1 ran all_reduce of 50000 x"),
    ],
)
def test_ranks_out_of_step_fail_within_the_timeout(program, message):
    assert message in run_on_ranks(failure_of, 2, program)[0]
