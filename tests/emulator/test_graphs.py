import gc
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.emulator.support import Cases, launches_of, mark_step, pending, ready, same, total, values

cases = Cases(2)
direct = Cases(PT_HPU_ENABLE_LAZY_COLLECTIVES="false")
eager = Cases(PT_HPU_LAZY_MODE="0")


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.cache = ready(4) * 0

    def forward(self, x):
        self.calls += 1
        self.capturing = torch.hpu.is_current_stream_capturing()
        self.cache.add_(x)
        for _ in range(2):
            x = x * 2
            mark_step()
            dist.all_reduce(x)
        self.unreturned = x + 5
        return x + 1


@cases.each(
    {
        "cached": ({}, 5, 6),  # The copy into the captured input is a launch.
        "dry run": ({"dry_run": True}, 10, 6),
        "no tensor cache": ({"disable_tensor_cache": True}, 10, 5),
    }
)
def replays_run_no_python_and_pay_for_each_break(options, at_capture, at_replay):
    model = torch.hpu.wrap_in_hpu_graph(Layers(), **options)
    for scale, expected in enumerate([at_capture, at_replay, at_replay], start=1):
        x, outputs = ready(4) * scale, []
        mark_step()
        assert launches_of(lambda: outputs.append(model(x))) == expected  # noqa: B023
        assert same(outputs[0], total(4) * scale * 8 + 1)
    assert (model.calls, model.capturing) == (1, False)
    assert same(model.cache, values(dist.get_rank(), 4) * 6)
    assert model.unreturned.isnan().all().item() == ("disable_tensor_cache" in options)


@cases.add
def each_shape_and_view_has_its_own_graph():
    calls = []
    double = torch.hpu.wrap_in_hpu_graph_func(lambda x, by: calls.append(by) or x * by, disable_tensor_cache=True)
    for _ in range(2):
        for x, by in [(pending(4), 2), (pending(5), 2), (pending(8)[4:], 2), (pending(4), 3)]:
            assert same(double(x, by=by), x.cpu() * by)
    assert len(calls) == 4


@cases.add
def warmup_bypass_and_limits():
    model = torch.hpu.wrap_in_hpu_graph(Layers(), max_graphs=1)
    model(ready(4), warmup_mode=True)
    assert launches_of(lambda: model(ready(4), warmup_mode=True)) == 0
    model(ready(4), bypass_hpu_graphs=True)
    model(ready(1))
    model(ready(1))
    assert model.calls == 4
    model.clear_cache()
    model(ready(4))
    assert model.calls == 5


@cases.add
def a_graph_reads_its_inputs_at_replay():
    x, graph = ready(4), torch.hpu.HPUGraph()
    with torch.hpu.graph(graph):
        assert torch.hpu.is_current_stream_capturing()
        y, noise = x[1:] * 2, torch.rand(8, device="hpu")
        dist.all_reduce(y.view(-1))
    first_noise = noise.cpu()
    x.copy_(torch.arange(4.0))
    assert launches_of(graph.replay) == 3
    assert y.tolist() == [4, 8, 12] and not same(noise, first_noise)
    graph.replayV2([x], [torch.ones(4, device="hpu")])
    assert y.tolist() == [4, 4, 4]


@cases.add
def values_read_in_a_dry_run_are_poison():
    read = []
    torch.hpu.wrap_in_hpu_graph_func(lambda x: read.append(x.sum().item()), dry_run=True)(ready(4))
    assert read[0] != read[0]


@cases.add
def a_failed_capture_ends():
    with pytest.raises(ZeroDivisionError):
        torch.hpu.wrap_in_hpu_graph_func(lambda: 1 / 0)()
    assert torch.hpu.wrap_in_hpu_graph_func(lambda: torch.ones(1, device="hpu"))().item() == 1


@cases.add
def steps_and_replays_leave_no_objects_behind():
    def objects_after(steps):
        for _ in range(steps):
            model(pending(4))
            dist.all_gather_into_tensor(torch.empty(8, device="hpu"), pending(4))
        torch.hpu.synchronize()
        return len(gc.get_objects())

    model = torch.hpu.wrap_in_hpu_graph(Layers())
    settled = objects_after(5)
    assert objects_after(60) - settled < 50  # A leak would leave at least one for each of the 60 steps.


@cases.each({"really run": (False,), "dry run": (True,)})
def freeing_another_graph_ends_the_capture(dry_run):
    def forward(x):
        x = x * 2
        mark_step()
        gc.collect()
        return x + 1

    dropped = torch.hpu.wrap_in_hpu_graph(nn.ReLU())
    dropped(ready(4))
    gc.disable()
    try:
        del dropped
        model = torch.hpu.wrap_in_hpu_graph_func(forward, dry_run=dry_run)
        first = model(ready(4)).cpu()
    finally:
        gc.enable()
    assert first.isnan().all() if dry_run else same(first, ready(4).cpu() * 2 + 1)
    assert not same(model(ready(4) + 1), ready(4).cpu() * 2 + 3)


@cases.add
def the_graph_context_collects_before_it_captures():
    torch.hpu.wrap_in_hpu_graph(nn.ReLU())(ready(4))
    x, graph = ready(4), torch.hpu.HPUGraph()
    with torch.hpu.graph(graph):
        gc.collect()
        y = x * 2
    x.copy_(torch.arange(4.0))
    graph.replay()
    assert y.tolist() == [0, 2, 4, 6]


def full(value, device="hpu"):
    return torch.full((2,), float(value)).to(device)


@cases.each({"cached": (False,), "no tensor cache": (True,)})
def what_a_graph_holds_goes_stale(disable_tensor_cache):
    def wrap(function):
        return torch.hpu.wrap_in_hpu_graph_func(function, disable_tensor_cache=disable_tensor_cache)

    double, first_input = wrap(lambda x: x * 2), full(1)
    first_output = double(first_input)
    double(full(5))
    assert first_output.tolist() == [10, 10]
    assert first_input.tolist() == ([1, 1] if disable_tensor_cache else [5, 5])
    assert double(full(7), warmup_mode=True).tolist() == [10, 10]

    rows = torch.arange(4.0).to("hpu")
    double(rows[:2]), double(torch.full((4,), 9.0).to("hpu")[:2])
    assert rows.tolist() == [9, 9, 2, 3]

    increment, later_input = wrap(lambda x: x.add_(1) * 1), full(5)
    increment(full(1)), increment(later_input)
    assert later_input.tolist() == ([6, 6] if disable_tensor_cache else [5, 5])

    add, twice = wrap(torch.add), full(1)
    add(twice, twice)
    assert add(full(2), full(3)).tolist() == [6, 6]

    upload = wrap(lambda x, scale: x.to("hpu") * scale)
    upload(full(1, "cpu"), torch.tensor(2.0))
    assert upload(full(3, "cpu"), torch.tensor(4.0)).tolist() == [2, 2]

    holder = nn.Module()
    holder.bias, shift = full(1), wrap(lambda x, holder: x + holder.bias)
    shift(full(0), holder)
    holder.bias = full(8)
    assert shift(full(0), holder).tolist() == [1, 1]


@cases.add
def a_result_that_is_not_returned_is_freed_after_the_launch_that_updates_it():
    """HPUGraph::mark_user_outputs lists it with its last user, and ExecuteCachedGraph frees that list."""
    kept = []

    def keep(x):
        kept.append(x * 2)
        torch.hpu.synchronize()
        return kept[0].add_(1) * 1

    assert same(torch.hpu.wrap_in_hpu_graph_func(keep, disable_tensor_cache=True)(ready(4)), ready(4).cpu() * 2 + 1)
    assert kept[0].isnan().all()


@cases.add
def clearing_inputs_frees_what_was_updated_in_place():
    model = torch.hpu.wrap_in_hpu_graph(Layers(), disable_tensor_cache=True)
    kept = model(ready(4))
    model.clear_inputs()
    assert model.cache.isnan().all() and same(kept, total(4) * 8 + 1)


@cases.add
def a_host_scalar_among_the_inputs_picks_the_later_replay_call():
    scale = torch.hpu.wrap_in_hpu_graph_func(torch.mul)
    scale(ready(4), torch.tensor(2.0))
    with mock.patch.object(torch.hpu.HPUGraph, "replay_with_inputs") as replay:
        scale(ready(4), torch.tensor(2.0))
    assert replay.call_count == 1


@cases.add
def a_dry_run_changes_no_random_number():
    def draws(function):
        torch.manual_seed(3)
        return [function().tolist() for _ in range(3)]

    def noise():
        return torch.rand(2, device="hpu")

    assert draws(torch.hpu.wrap_in_hpu_graph_func(noise, dry_run=True)) == draws(noise)


@direct.add
def the_direct_group_cannot_be_captured():
    with pytest.raises(RuntimeError, match="PT_HPU_ENABLE_LAZY_COLLECTIVES"):
        torch.hpu.wrap_in_hpu_graph(Layers())(ready(4))


@eager.add
def eager_mode_refuses_an_input_that_is_on_the_host():
    with pytest.raises(RuntimeError, match="two devices"):
        ready(3) + torch.ones(3)


@eager.add
def eager_mode_has_no_graphs():
    with pytest.raises(NotImplementedError, match="an HPU graph with PT_HPU_LAZY_MODE=0 is not emulated"):
        torch.hpu.HPUGraph().capture_begin()


@pytest.mark.parametrize(("group", "name"), [(group, name) for group in (cases, direct, eager) for name in group])
def test_on_ranks(group, name):
    group.check(sys.modules[__name__], name)
