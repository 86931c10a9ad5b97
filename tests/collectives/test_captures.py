"""What a replay would get wrong: a capture that the collector cut short, and memory that something else still needs."""

import gc
import itertools
from unittest import mock

import pytest
import torch

import hpu_tp
from hpu_tp import bridge
from hpu_tp.collectives import steps
from hpu_tp.collectives.stock import Stock
from tests.collectives.scheduling.support import MODES, communicator, on_ranks
from tests.ranks import run_on_ranks


def module_of(forward):
    module = torch.nn.Module()
    module.forward = forward
    return module


def uploaded(value):
    return torch.full((1,), float(value)).to("hpu")


PROTECTORS = {
    "Communicator": lambda model: hpu_tp.Communicator(),
    "Stock": lambda model: Stock(),
    "optimize": hpu_tp.optimize,
    "our wrapper": lambda model: bridge.wrap_in_hpu_graph(torch.nn.Identity()),
}


def capture_while_a_dropped_model_is_collected(protector):
    def forward(x):
        doubled = x * 2
        gc.collect()
        freed_within.append(reset.call_count)
        return doubled + 1

    gc.disable()
    gc.freeze()  # So that collecting is quick.
    freed_within, model, graph_class = [], module_of(forward), torch.hpu.HPUGraph
    torch.hpu.wrap_in_hpu_graph(torch.nn.ReLU())(uploaded(1))  # Dropped, in a reference cycle.
    PROTECTORS[protector](model)
    torch.hpu.wrap_in_hpu_graph(model, disable_tensor_cache=True)
    with mock.patch.object(graph_class, "reset", autospec=True, side_effect=graph_class.reset) as reset:
        return [model(uploaded(value)).item() for value in (1, 2, 3)], freed_within, reset.call_count


@pytest.mark.parametrize("protector", PROTECTORS)
def test_a_graph_that_dies_during_a_capture_is_freed_after_it(protector):
    assert run_on_ranks(capture_while_a_dropped_model_is_collected, 1, protector) == [([3, 5, 7], [0], 1)]


@on_ranks("lazy 2")
def test_every_way_of_replaying_is_announced():
    for disable_tensor_cache, scale in itertools.product((False, True), (2, torch.tensor(2.0))):
        model = bridge.wrap_in_hpu_graph(module_of(torch.mul), disable_tensor_cache=disable_tensor_cache)
        model(uploaded(1), scale)
        actions = []
        with bridge.intercept_graphs(lambda action, graph, actions=actions: actions.append(action)):
            model(uploaded(1), scale)
        assert actions == ["replay"]


@on_ranks("lazy 2")
def test_steps_are_not_traced_after_a_capture_that_never_ended():
    communicator("auto")
    torch.hpu.HPUGraph().capture_begin()  # As the bridge's wrapper leaves it when the model raises.
    with hpu_tp.step():
        assert steps.live_analysis() is None


@on_ranks("lazy 2")
def test_a_dict_is_not_broadcast_where_replays_would_leave_it_stale():
    comm = communicator()
    model = bridge.wrap_in_hpu_graph(module_of(lambda x: x * comm.broadcast_dict({"scale": 2})["scale"]))
    with pytest.raises(hpu_tp.HpuTpError, match="call it outside the graph"):
        model(uploaded(1))


@on_ranks("lazy 2")
def test_all_reduce_leaves_constants_inputs_and_residuals():
    for mode, disable_tensor_cache in itertools.product(MODES, (False, True)):
        comm = communicator(mode)
        for forward, expected in [
            (lambda x, comm=comm: comm.all_reduce(uploaded(comm.rank + 1)) + x, [4, 5, 6]),
            (comm.all_reduce, [2, 4, 6]),
            (lambda x, comm=comm: comm.all_reduce(square := x * x) + square, [3, 12, 27]),
        ]:
            model = hpu_tp.optimize(module_of(forward))
            bridge.wrap_in_hpu_graph(model, disable_tensor_cache=disable_tensor_cache)
            assert [model(uploaded(value)).item() for value in (1, 2, 3)] == expected, mode


@on_ranks("lazy 2")
def test_what_was_gathered_outlives_replays_and_later_blocks():
    for mode in MODES:
        comm = communicator(mode)

        def gather(x, comm=comm):
            with comm.gathered([x]) as (everyone,):
                return everyone

        first, second = (bridge.wrap_in_hpu_graph(hpu_tp.optimize(module_of(gather))) for _ in range(2))
        for offset in (0, 100):
            with comm.gathered([uploaded(offset + comm.rank)]) as (held,):
                results = [held, first(uploaded(offset + 10 + comm.rank)), second(uploaded(offset + 20 + comm.rank))]
            results.append(gather(uploaded(offset + 30 + comm.rank)))
            assert (torch.stack(results) - offset).tolist() == [[0, 1], [10, 11], [20, 21], [30, 31]], mode


@on_ranks("lazy 2")
def test_a_gather_reads_a_copy_of_a_view_or_a_permuted_tensor():
    images = [torch.arange(24.0).view(1, 2, 3, 4) + rank for rank in range(2)]
    weight = torch.arange(4.0).view(2, 2, 1, 1)
    for mode in MODES:
        comm = communicator(mode)
        convolved = torch.nn.functional.conv2d(images[comm.rank].to("hpu"), weight.to("hpu"))
        results = [comm.all_gather(convolved, 0), *comm.all_gather_many([convolved])]
        convolved.zero_()
        bridge.mark_step()
        expected = torch.nn.functional.conv2d(torch.cat(images), weight)
        assert [result.tolist() for result in results] == [expected.tolist()] * 2, mode
