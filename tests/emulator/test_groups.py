"""The "hccl" group as programs use it."""

import functools
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from hpu_tp.errors import HpuTpError
from tests.emulator.support import Cases, every_rank, launches_of, mark_step, pending, ready, same, total

lazy = Cases(3)
direct = Cases(3, modes=("grad",), PT_HPU_ENABLE_LAZY_COLLECTIVES="0")


def both(function):
    return lazy.add(direct.add(function))


@both
def reductions():
    for op, combine in [("MIN", torch.minimum), ("MAX", torch.maximum), ("PRODUCT", torch.mul)]:
        x = pending(5)
        dist.all_reduce(x, getattr(dist.ReduceOp, op))
        assert same(x, functools.reduce(combine, every_rank(5)))
    x = pending(5)
    dist.reduce(x, 1)
    assert same(x, total(5) if dist.get_rank() == 1 else every_rank(5)[dist.get_rank()])
    with pytest.raises(RuntimeError, match="AVG"):
        dist.all_reduce(x, dist.ReduceOp.AVG)


@both
def large_scalar_and_empty_operands():
    for shape in [(100_000,), (), (0, 3)]:
        x = pending(*shape)
        dist.all_reduce(x)
        assert same(x, total(*shape))


@both
def integer_sums_round_through_fp32():
    x = torch.tensor([2**24 + 1 if dist.get_rank() == 0 else 0, 5], device="hpu")
    dist.all_reduce(x)
    assert x.tolist() == [2**24, 15]


@both
def uneven_all_to_all():
    rank = dist.get_rank()
    out = torch.empty(3 * rank, 2, device="hpu")
    dist.all_to_all_single(out, pending(3, 2), [rank] * 3, [0, 1, 2])
    assert same(out, torch.cat([sent.split([0, 1, 2])[rank] for sent in every_rank(3, 2)]))


@both
def all_to_all_checks_the_splits_of_its_output():
    with pytest.raises(HpuTpError, match=r"brought \(2, 2, 2\) elements in place of \(1, 2, 3\)"):
        dist.all_to_all_single(ready(6), ready(6), [1, 2, 3], [2, 2, 2])
    with pytest.raises(RuntimeError, match="cannot split 5 rows among 3 ranks"):
        dist.all_to_all_single(ready(5), ready(6), None, [2, 2, 2])


@both
def gather_reaches_its_root():
    rows = [torch.empty(2, device="hpu") for _ in range(3)] if dist.get_rank() == 1 else None
    dist.gather(pending(2), rows, dst=1)
    assert rows is None or same(torch.stack(rows), torch.stack(every_rank(2)))


@both
def int16_travels_only_through_fp32():
    x = ready(4, dtype=torch.int16)
    with pytest.raises(RuntimeError, match=r"all_gather cannot take torch\.int16"):
        dist.all_gather_into_tensor(ready(12, dtype=torch.int16), x)
    dist.all_reduce(x)
    assert same(x, total(4, dtype=torch.int16))


@both
def a_rank_outside_the_group_is_refused():
    for call in (dist.send, dist.recv, dist.broadcast, dist.reduce):
        with pytest.raises(RuntimeError, match="names rank 3, but its group has 3 ranks"):
            call(ready(2), 3)


@both
def a_ring_of_sends_and_receives():
    rank = dist.get_rank()
    x, received = pending(10_000), torch.empty(10_000, device="hpu")
    ring = [dist.P2POp(dist.isend, x, (rank + 1) % 3), dist.P2POp(dist.irecv, received, (rank - 1) % 3)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert same(received, every_rank(10_000)[rank - 1])


@both
def objects():
    gathered, sent = [None] * 3, [{"from": dist.get_rank()}, "odd"]
    for padding in ("", "x"):
        dist.all_gather_object(gathered, padding + "r" * dist.get_rank())
        assert gathered == [padding + "r" * rank for rank in range(3)]
    dist.broadcast_object_list(sent, src=2)
    assert sent == [{"from": 2}, "odd"]


@both
def subgroups_and_host_groups():
    pair, gloo, mixed = (
        dist.new_group([0, 2]),
        dist.new_group(backend="gloo"),
        dist.new_group(backend="cpu:gloo,hpu:hccl"),
    )
    if dist.get_rank() != 1:
        x = pending(4)
        dist.all_reduce(x, group=pair)
        assert same(x, sum(every_rank(4)[::2]))
        assert (pair.rank(), pair.size(), dist.get_backend(pair)) == (dist.get_rank() // 2, 2, "hccl")
        assert pair.group_name not in ("", dist.group.WORLD.group_name)
    for group, device in [(gloo, "cpu"), (mixed, "cpu"), (mixed, "hpu")]:
        x, out = ready(4).to(device), torch.empty(12, device=device)
        dist.all_gather_into_tensor(out, x, group)
        dist.all_reduce(out, group=group)
        assert same(out, 3 * torch.cat(every_rank(4)))
    with pytest.raises(RuntimeError, match="device type cpu"):
        dist.all_reduce(torch.ones(1))
    for group in (pair, gloo, mixed):
        dist.barrier()
        dist.destroy_process_group(group)


@both
def direct_calls_under_the_old_names():
    group, x, out = dist.group.WORLD, pending(6), torch.empty(18, device="hpu")
    group.allreduce([x], dist.AllreduceOptions()).wait()
    group._allgather_base(out, x).wait()
    group._reduce_scatter_base(x, out, dist.ReduceScatterOptions()).wait()
    assert same(x, 3 * total(6))
    group.alltoall_base(out[:6], pending(6), [], [], dist.AllToAllOptions()).wait()
    assert same(out[:6], torch.cat([sent.chunk(3)[group.rank()] for sent in every_rank(6)]))
    group.broadcast([out], dist.BroadcastOptions()).wait()
    assert same(out[:6], torch.cat([sent[:2] for sent in every_rank(6)]))


@lazy.add
def a_call_passes_through_one_public_method():
    other_name = "_allgather_base" if hasattr(dist, "all_gather_single") else "all_gather_single"
    with mock.patch.object(type(dist.group.WORLD), other_name, side_effect=AssertionError):
        out = torch.empty(12, device="hpu")
        dist.all_gather_into_tensor(out, ready(4))
    assert same(out, torch.cat(every_rank(4)))


@lazy.add
def coalesced_collectives_share_a_launch():
    def reduce_both():
        with dist._coalescing_manager(device=torch.device("hpu")):
            dist.all_reduce(a)
            dist.all_reduce(b)

    def gather_both():
        with dist._coalescing_manager():
            for out, x in zip(outs, (a, b), strict=True):
                dist.all_gather_into_tensor(out, x)

    a, b, outs = pending(2), pending(3), [torch.empty(size, device="hpu") for size in (6, 9)]
    assert (launches_of(reduce_both), launches_of(gather_both)) == (1, 1)
    assert same(outs[0], total(2).repeat(3)) and same(outs[1], total(3).repeat(3))


@lazy.add
def a_list_gather_leaves_its_odd_input_padded():
    x, outs = ready(3, dtype=torch.uint8), [torch.empty(3, dtype=torch.uint8, device="hpu") for _ in range(3)]
    dist.all_gather(outs, x)
    assert x.shape == (4,) and all(map(same, outs, every_rank(3, dtype=torch.uint8)))


@lazy.add
def what_the_bridge_garbles_is_named_and_poisoned():
    out = torch.zeros(2, dtype=torch.float16, device="hpu")
    with pytest.warns(RuntimeWarning, match="reduce_scatter_tensor adds the bits of torch.float16"):
        dist.reduce_scatter_tensor(out, ready(6, dtype=torch.float16))
    assert out.isnan().all()


@lazy.add
def unsupported_calls_are_named():
    with pytest.raises(NotImplementedError, match="all_to_all of lists"):
        dist.all_to_all(list(ready(3, 2)), list(ready(3, 2)))
    with pytest.raises(RuntimeError, match="cannot pair 4 x"):
        dist.all_gather_into_tensor(ready(4), ready(4))
    mark_step()


@pytest.mark.parametrize(("cases", "name"), [(cases, name) for cases in (lazy, direct) for name in cases])
def test_on_ranks(cases, name):
    cases.check(sys.modules[__name__], name)
