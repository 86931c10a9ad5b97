"""Public incidents around collectives. docs/rules.md links to each."""

import gc
import random
import time

import pytest
import torch
import torch.distributed as dist

import hpu_tp
from hpu_tp import bridge
from hpu_tp.collectives.stock import Stock
from tests.ranks import run_on_ranks
from tests.recording import COUNTING, line_of, recorded, report_of

REPLAYS = 1000
LAYERS = 62


def shard(rank, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(rank))


class ThreeOperands(torch.nn.Module):
    def __init__(self, all_reduce):
        super().__init__()
        self.all_reduce = all_reduce

    def forward(self, x):
        fresh = self.all_reduce(x * 2) + 1
        view = self.all_reduce((x * 3).view(-1)) + 1
        view_of_written = self.all_reduce((x * 5).add_(x).view(-1)) + 1
        return torch.cat([fresh.view(-1), view, view_of_written])


def replay_with_delays(mode):
    comm = hpu_tp.Communicator(settings=hpu_tp.Settings(mode=mode))
    model = bridge.wrap_in_hpu_graph(hpu_tp.optimize(ThreeOperands(comm.all_reduce_donated)))
    delays, results = random.Random(comm.rank), []
    capture_input, *inputs = shard(comm.rank, REPLAYS + 1, 2, 3)
    model(capture_input.to("hpu")).cpu()
    before = bridge.launches()
    for x in inputs:
        time.sleep(delays.choice([0, 0, 0, 0.001]))
        results.append(model(x.to("hpu")).cpu())
    return torch.stack(results), bridge.launches() - before


# Each replay also launches the copy of its input, and the trailing compute.
@pytest.mark.parametrize(("mode", "per_replay"), [("off", 2 + 3 + 3 + 2), ("auto", 3 + 2)])
def test_1_a_thousand_replays_are_right_with_and_without_the_break(mode, per_replay):
    total = (shard(0, REPLAYS + 1, 2, 3) + shard(1, REPLAYS + 1, 2, 3))[1:].flatten(1)
    expected = torch.cat([total * 2, total * 3, total * 6], dim=1) + 1
    for results, launches in run_on_ranks(replay_with_delays, 2, mode, env=COUNTING, timeout=280):
        torch.testing.assert_close(results, expected)
        assert launches == REPLAYS * per_replay


def set_the_flag_after_the_import(late_ranks):
    """As in vLLM's driver process, whose workers inherit the flag in time."""
    if dist.get_rank() in late_ranks:
        bridge.state = lambda: bridge.State.LAZY
    comm = hpu_tp.Communicator()
    x = torch.full((2,), comm.rank + 1.0).to("hpu")
    without_graphs = comm.all_reduce(x).tolist()
    without_collectives = bridge.wrap_in_hpu_graph(torch.nn.ReLU())(x).tolist()
    with pytest.raises(hpu_tp.HpuTpError) as refusal:
        bridge.wrap_in_hpu_graph(ThreeOperands(comm.all_reduce))(x)
    return without_graphs, without_collectives, str(refusal.value)


def test_2_a_flag_set_too_late_on_one_rank_stops_all_at_the_first_captured_collective():
    for rank, (sums, plain, message) in enumerate(run_on_ranks(set_the_flag_after_the_import, 2, [1])):
        assert (sums, plain) == ([3, 3], [rank + 1] * 2)
        assert message.startswith("on rank 1, PT_HPU_ENABLE_LAZY_COLLECTIVES=")
        assert "was set after habana_frameworks.torch was imported" in message


class Gathers(torch.nn.Module):
    def __init__(self, gather):
        super().__init__()
        self.gather = gather

    def forward(self, x):
        for _ in range(LAYERS):
            x = self.gather(x * 0.5).view(2, -1).sum(0)
        return x


def bytes_kept_by_graphs():
    import habana_frameworks.torch as htorch

    x = shard(dist.get_rank(), 1024).to("hpu")
    shared = torch.zeros(2048).to("hpu")

    def into_shared(part):
        bridge.mark_step()
        dist.all_gather_single(shared, part)
        return shared

    comm = hpu_tp.Communicator(settings=hpu_tp.Settings(mode="auto"))

    def into_lent(part):
        with comm.gathered([part]) as [whole]:
            return whole + 0

    gathers = {"shared": into_shared, "lent": into_lent, "stock": Stock().all_gather}
    gathers |= {mode: hpu_tp.Communicator(settings=hpu_tp.Settings(mode=mode)).all_gather for mode in ("safe", "auto")}
    kept, models = {}, []
    gc.collect()
    gc.freeze()  # The emulator measures memory by searching the heap.
    for name, gather in gathers.items():
        before = htorch.hpu.memory_allocated()
        models.append(bridge.wrap_in_hpu_graph(hpu_tp.optimize(Gathers(gather)), disable_tensor_cache=True))
        models[-1](x).cpu()
        gc.collect()
        kept[name] = htorch.hpu.memory_allocated() - before
    return kept


def test_6_a_graph_keeps_one_lent_gather_buffer_for_all_layers():
    kept = run_on_ranks(bytes_kept_by_graphs, 2)[0]
    assert kept["stock"] - kept["shared"] == LAYERS * 2048 * 4, kept
    assert max(kept["safe"], kept["auto"]) <= kept["stock"], kept
    assert kept["lent"] == kept["shared"] + 2048 * 4, kept  # The hand-shared buffer was made before the count.


def reduce_twice():
    y = shard(dist.get_rank(), 4).to("hpu") * 1
    dist.all_reduce(y)
    dist.all_reduce(y)  # again
    return y.cpu()


def mean_square(reduce):
    variance = shard(dist.get_rank(), 4).to("hpu").pow(2).mean(0, keepdim=True)
    if reduce:
        dist.all_reduce(variance)
        variance = variance / 2
    return variance.cpu()


def reductions():
    return recorded(reduce_twice), recorded(mean_square, True), recorded(mean_square, False)


def test_7_a_second_reduction_is_found_and_a_missing_one_changes_the_answer():
    twice, once, missing = zip(*run_on_ranks(reductions, 2, env=COUNTING), strict=True)
    shards = torch.stack([shard(0, 4), shard(1, 4)])
    found = [(finding.rule, finding.line) for finding in report_of(twice).findings]
    assert found == [("reduced-twice", line_of(reduce_twice, "# again"))]
    torch.testing.assert_close(twice[0].result, 2 * shards.sum(0))
    assert report_of(once).findings == []
    torch.testing.assert_close(once[0].result[0], shards.pow(2).mean())
    assert not torch.allclose(missing[0].result[0], shards.pow(2).mean(), rtol=0.01)
