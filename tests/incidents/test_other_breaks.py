"""Public incidents with breaks that guard no collective. docs/rules.md links to each.

Each program must get the verdict `keep`, and must launch the same graphs inside a captured step of `auto`.
"""

import functools
import gc
import itertools
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

import hpu_tp
from hpu_tp import bridge
from tests.ranks import run_on_ranks
from tests.recording import COUNTING, explained, recorded, report_of

LAYERS = 62
TILES = 2000
INTERVALS = (1, 2, 4, 62)


def data(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def router(x):
    scores = torch.sigmoid((x * 0.01).bfloat16()).float()
    bridge.mark_step()
    return torch.topk(scores + x * 1e-4, 3).indices


def softmax(dtype, x):
    scores = (x @ x.t()).to(dtype).float()
    bridge.mark_step()
    return torch.softmax(scores + 0.5, dim=-1)


def experts(batch, x):
    tokens = total = x[:batch]
    for expert in range(1, 5):
        total = total + torch.relu(tokens * expert)
        bridge.mark_step()
    return total * 1


def layers(interval, x):
    x = x.abs()
    bridge.mark_step()
    for layer in range(1, LAYERS + 1):
        x = torch.tanh(x * 1.5)
        if layer % interval == 0:
            bridge.mark_step()
    return x + 1


def merge_embeddings(threshold, x):
    embedded = x * 2
    bridge.mark_step()
    embedded[x[:, 0] > threshold] = x[0]
    return embedded


PROGRAMS = {
    "router": router,
    "softmax in bf16": functools.partial(softmax, torch.bfloat16),
    "softmax in fp8": functools.partial(softmax, torch.float8_e4m3fn),
    **{f"experts at batch {batch}": functools.partial(experts, batch) for batch in (1, 8)},
    **{f"every {interval}": functools.partial(layers, interval) for interval in INTERVALS},
    "merge": functools.partial(merge_embeddings, 0.0),
}


class Step(torch.nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program = program

    def forward(self, x):
        return self.program(x)


def counted(counter, function, *args):
    bridge.synchronize()
    before = counter()
    result = function(*args).cpu()
    return result, counter() - before


def tiled_attention(q):
    import habana_frameworks.torch.core as htcore

    attention = SimpleNamespace(mark=htcore.mark_step)
    out = torch.empty(TILES, 2, device="hpu")
    for tile in range(TILES):
        out[tile] = q[tile]
        if tile % 50 == 49:
            attention.mark()
    return out.cpu()


def load_in_slices():
    import habana_frameworks.torch as htorch

    gc.collect()
    gc.freeze()  # The emulator measures memory by searching the heap.
    parents, weights, used = [data(layer, 2, 256).to("hpu") for layer in range(6)], [], []
    while parents:
        weights.append(parents.pop()[0].clone())
        bridge.mark_step()
        used.append(htorch.hpu.memory_allocated())
    return used


def run_all():
    import habana_frameworks.torch.core as htcore

    x, own_mark = data(0, 8, 16).to("hpu"), htcore.mark_step
    hpu_tp.Communicator(settings=hpu_tp.Settings(mode="auto"))
    found = {"intercepted": htcore.mark_step is not own_mark or _get_current_dispatch_mode() is not None}
    found["load"] = recorded(load_in_slices)
    found["recipes"] = counted(bridge.compilations, hpu_tp.optimize(Step(PROGRAMS["every 1"])), x)[1]
    merges = [hpu_tp.optimize(Step(functools.partial(merge_embeddings, threshold))) for threshold in (0.5, 0.1, -0.5)]
    found["merge recipes"] = [counted(bridge.compilations, merge, x)[1] for merge in merges]
    for name, program in PROGRAMS.items():
        graphed = bridge.wrap_in_hpu_graph(hpu_tp.optimize(Step(program)))
        found[name] = SimpleNamespace(
            recording=recorded(lambda program=program: program(x).cpu()), in_auto=counted(bridge.launches, graphed, x)
        )
    bridge.mark_step()  # Ends the stage submission that the masked write began.
    found["tiles"] = recorded(tiled_attention, data(1, TILES, 2).to("hpu"))
    return found


@pytest.fixture(scope="module")
def found():
    return run_on_ranks(run_all, 1, env=COUNTING)[0]


def assert_kept(found, name, launches):
    recording, (result, launches_in_auto) = found[name].recording, found[name].in_auto
    report = report_of([recording])
    assert {(site.verdict, site.rule) for site in report.sites} == {("keep", "not-a-guard")}
    assert report.launches.now == report.launches.advised == recording.launches == launches_in_auto == launches
    torch.testing.assert_close(result, PROGRAMS[name](data(0, 8, 16)))


def test_9_the_routers_break_stays(found):
    assert_kept(found, "router", launches=2)


@pytest.mark.parametrize("dtype", ["bf16", "fp8"])
def test_10_the_break_before_an_fp32_softmax_stays(found, dtype):
    assert_kept(found, f"softmax in {dtype}", launches=2)


@pytest.mark.parametrize("batch", [1, 8])
def test_11_the_break_in_the_expert_loop_stays_at_every_batch_size(found, batch):
    assert_kept(found, f"experts at batch {batch}", launches=5)


def test_12_all_layers_share_one_recipe(found):
    assert found["recipes"] == 3  # The embedding, the layer, the head.
    assert len(report_of([found["every 1"].recording]).sites) == 2


@pytest.mark.parametrize("interval", INTERVALS)
def test_13_the_users_interval_is_honoured(found, interval):
    assert_kept(found, f"every {interval}", launches=LAYERS // interval + 2)


def test_14_the_break_before_a_masked_write_stays(found):
    assert_kept(found, "merge", launches=4)  # The bridge launches the mask, and then a nonzero of its own.
    assert found["merge recipes"][1:] == [0, 0]


def test_15_periodic_breaks_bound_the_largest_graph(found):
    report, (rank,) = explained([found["tiles"]])
    assert [site.verdict for site in report.sites] == ["keep"]
    assert report.launches.advised == found["tiles"].launches == TILES // 50
    assert max(done.ops for done in rank.recorded.steps[0].breaks()) == 50
    assert torch.equal(found["tiles"].result, data(1, TILES, 2))


def test_17_loading_frees_each_parent_and_is_not_intercepted(found):
    used = found["load"].result
    assert [later - earlier for earlier, later in itertools.pairwise(used)] == [-256 * 4] * 5
    assert [site.verdict for site in report_of([found["load"]]).sites] == ["keep"]
    assert not found["intercepted"]
