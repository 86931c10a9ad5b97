"""What launches, what doesn't, and what the bridge's metrics and events say."""

import sys

import pytest
import torch

from tests.emulator.support import Cases, launches_of, mark_step, pending, ready, same, values

cases = Cases()
limited = Cases(PT_HPU_MAX_COMPOUND_OP_SIZE="0x4")
limited_nodes = Cases(PT_HPU_MAX_ACCUM_SIZE="5")
op_by_op = Cases(PT_HPU_LAZY_MODE="2")


def chain(count):
    x = ready(3)
    for _ in range(count):
        x = x + 1
    return x


def switch_stream():
    with torch.hpu.stream(torch.hpu.Stream()):
        pass


# name: (an action on a materialised and a pending tensor, its launches)
ACTIONS = {
    "mark_step": (lambda done, x: [mark_step(), mark_step()], 1),
    "item of a ready tensor": (lambda done, x: done[0, 0].item(), 1),
    "bool": (lambda done, x: bool(done[0, 0]), 1),
    "cpu of a ready tensor": (lambda done, x: done.cpu(), 0),
    "cpu of a pending tensor": (lambda done, x: x.cpu(), 1),
    "cpu of a view of a pending tensor": (lambda done, x: x[1].cpu(), 1),
    "cpu of a strided view": (lambda done, x: done.t().cpu(), 1),
    "cpu of a strided pending view": (lambda done, x: x.t().cpu(), 2),
    "upload": (lambda done, x: [done.copy_(torch.ones(2, 3)), torch.ones(3).to("hpu")], 0),
    "upload to a pending tensor": (lambda done, x: x.copy_(torch.ones(2, 3)), 1),
    "upload to a view": (lambda done, x: x[0].copy_(torch.ones(3)), 0),
    "synchronize": (lambda done, x: torch.hpu.synchronize(), 1),
    "event": (lambda done, x: torch.hpu.Event().record(), 1),
    "event on another stream": (lambda done, x: torch.hpu.Event().record(torch.hpu.Stream()), 0),
    "stream synchronize": (lambda done, x: torch.hpu.current_stream().synchronize(), 1),
    "stream switch": (lambda done, x: switch_stream(), 1),
    "same stream": (lambda done, x: torch.hpu.set_stream(torch.hpu.default_stream()), 0),
    "out of the right shape": (lambda done, x: torch.add(x, 1, out=done), 0),
    "out of the wrong shape": (lambda done, x: torch.add(x, 1, out=done.new_empty(0)), 1),
    "resize": (lambda done, x: x.resize_(7), 1),
    "nonzero": (lambda done, x: x.nonzero(), 1),
    "index_put by mask": (lambda done, x: x.index_put_((done > 1,), done[0, 0]), 2),
    "index_put by position": (lambda done, x: x.index_put_((done[0, :1].long() * 0,), done[0]), 0),
    "metadata": (lambda done, x: (x.shape, x.data_ptr(), x.untyped_storage(), x._is_view(), x.detach()), 0),
}


@cases.each(ACTIONS)
def launches_with_work_pending(action, expected):
    done, x = ready(2, 3), pending(2, 3)
    assert launches_of(lambda: action(done, x)) == expected


@cases.add
def only_live_tensors_launch():
    x = ready(4)
    assert launches_of(lambda: [(x + 1).shape, mark_step()]) == 0
    assert launches_of(lambda: [x.view(2, 2), torch.empty(3, device="hpu"), mark_step()]) == 0
    assert launches_of(lambda: [(x + 1).view(2, 2), mark_step()]) == 1
    assert launches_of(lambda: [(x + 1).detach(), mark_step()]) == 1
    assert launches_of(lambda: [x[:2].zero_().shape, mark_step()]) == 1
    assert launches_of(lambda: [torch.zeros(3, device="hpu"), mark_step()]) == 1


@cases.add
def a_long_chain_needs_no_recursion():
    assert same(chain(5000), values(0, 3) + 5000)


@cases.add
def a_failed_launch_leaves_the_device_usable():
    out_of_range = ready(3)[torch.tensor([9], device="hpu")]
    with pytest.raises(IndexError):
        out_of_range.cpu()
    assert same(chain(2), values(0, 3) + 2)


@cases.add
def stage_submission_doubles_until_an_explicit_mark():
    ready(3).nonzero()
    assert [launches_of(lambda count=count: chain(count)) for count in (9, 1, 19, 1, 39, 1)] == [0, 1, 0, 1, 0, 1]
    ready(3).nonzero()
    mark_step()
    assert launches_of(lambda: chain(100)) == 0


@cases.add
def identical_layers_compile_once():
    width = 11 + torch.is_inference_mode_enabled()
    x, metrics = ready(2, width), torch.hpu.metrics
    with (
        metrics.metric_localcontext("graph_compilation") as compiled,
        metrics.metric_localcontext("recipe_cache") as cache,
    ):
        for layer in range(5):
            x = (x @ ready(width, width)).tanh() * (layer + 0.5)
            mark_step()
        x = x.sum()
        mark_step()
    chain(7).cpu()
    assert dict(compiled.stats())["TotalNumber"] == 2
    assert (dict(cache.stats())["TotalHit"], dict(cache.stats())["TotalMiss"]) == (4, 2)


@cases.add
def memory_is_returned():
    before = torch.hpu.memory_allocated()
    x = ready(1000) + 1
    mark_step()
    assert torch.hpu.memory_stats()["InUse"] == before + x.nbytes
    del x
    assert torch.hpu.memory_allocated() == before


@limited.add
def the_compound_op_limit_steps():
    assert launches_of(lambda: chain(11)) == 2


@limited_nodes.add
def the_node_limit_steps():
    assert launches_of(lambda: chain(16)) == 3


@op_by_op.add
def mode_two_steps_after_every_op():
    assert launches_of(lambda: chain(6)) == 6


@pytest.mark.parametrize(
    ("group", "name"), [(group, name) for group in (cases, limited, limited_nodes, op_by_op) for name in group]
)
def test_on_ranks(group, name):
    group.check(sys.modules[__name__], name)
