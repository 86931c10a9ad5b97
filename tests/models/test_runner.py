import functools
import gc
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch

from hpu_tp.checks import reference
from hpu_tp.checks.built_in import Variant
from hpu_tp.checks.demo import STEPS, measure
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.models.checkpoint import Checkpoint
from hpu_tp.models.minimax_m2 import ModelOptions
from hpu_tp.models.qk_norm import STRATEGIES
from hpu_tp.models.runner import Runner
from hpu_tp.models.shard import Shard
from hpu_tp.settings import Settings
from tests.models.threads import on_threads
from tests.models.tiny import LAYERS, PROMPTS, OneRank, assert_same_answers, greedy_logits
from tests.ranks import run_on_ranks

BATCHES = [PROMPTS, [[7, 8]], [[9, 1, 4], [50], [2, 99, 6]], [[5, 5, 6, 7, 1], [3, 2]]]


class Case(NamedTuple):
    calls: str
    qk_norm: str
    dtype: str = "float32"
    expert_parallel: bool = False
    fp8_operands: bool = False
    graphs: bool | None = None

    def __str__(self):
        return "-".join(map(str, self))


MODES = ("off", "safe", "auto")
DTYPES = ("float32", "bfloat16")
PARITY = [
    *(Case("auto", strategy) for strategy in STRATEGIES),
    Case("auto", "adaptive", expert_parallel=True),
    Case("off", "fused"),
    Case("safe", "fused"),
]
BF16 = [Case(mode, "fused", "bfloat16") for mode in MODES]
# Launches and collectives for each layer, then the other launches: one or two each for the embedding and the logits
# gather, and one each for the final norm and for reordering the gathered logits.
COUNTS = {
    Case("fork", "split"): (9, 4, 6),
    Case("off", "split"): (9, 4, 6),
    Case("unguarded", "replicated"): (4, 2, 4),
    Case("safe", "fused"): (6, 3, 6),
    Case("safe", "adaptive"): (4, 2, 6),
    Case("auto", "fused"): (3, 3, 4),
    Case("auto", "adaptive"): (2, 2, 4),
    Case("auto", "adaptive", expert_parallel=True): (2, 2, 4),
    Case("fork", "split", fp8_operands=True): (10, 4, 6),
    Case("unguarded", "replicated", fp8_operands=True): (6, 2, 4),
    Case("auto", "adaptive", fp8_operands=True): (2, 2, 4),
}
UNCAPTURED = Case("auto", "adaptive", graphs=False)
AT_TWO = [*(Case(m, s, d) for m in MODES for s in STRATEGIES for d in DTYPES), *COUNTS, UNCAPTURED]


def run_cases(folder, cases, device):
    results = {}
    for case in dict.fromkeys(cases):
        comm = Variant(case.calls, case.qk_norm).collectives(Settings())
        # The adaptive norm is fused for this prefill, and replicated for the decode steps.
        options = ModelOptions(qk_norm=case.qk_norm, qk_norm_tokens=4, max_length=12, fp8_operands=case.fp8_operands)
        layout = {"dtype": getattr(torch, case.dtype), "expert_parallel": case.expert_parallel, "graphs": case.graphs}
        runner = Runner.load(folder, comm, options, **layout)
        assert runner.shard.device.type == device
        results[case] = measure(runner, PROMPTS, torch.load(folder / "text.pt"))
    if comm.size == 2:
        results["batches"] = [runner.generate(prompts, 3).logits for prompts in BATCHES]
        results["beside garbage"] = generate_beside_garbage(folder, comm)
    return results


def generate_beside_garbage(folder, comm):
    """The collector frees a dropped runner's graphs in the middle of the next one's capture."""
    dropped, runner = [Runner.load(folder, comm)], Runner.load(folder, comm)
    dropped[0].generate(PROMPTS, 2)

    def collect(*_):
        if dropped:
            dropped.clear()
            gc.collect()

    runner.model.layers[1].register_forward_hook(collect)
    return runner.generate(PROMPTS, STEPS).logits


@pytest.fixture(scope="module")
def expected(model):
    return greedy_logits(model, steps=STEPS)


@pytest.fixture(scope="module")
def on_ranks(folder, expected):
    torch.save(expected.argmax(dim=-1), folder / "text.pt")

    @functools.cache
    def launch(size, emulate):
        cases = [*(AT_TWO if size == 2 and emulate else []), *(BF16 if size > 2 else []), *PARITY]
        arguments = (run_cases, size, folder, cases, "hpu" if emulate else "cpu")
        env = {"PT_HPU_ENABLE_CACHE_METRICS": "1"}
        return pool.submit(run_on_ranks, *arguments, emulate=emulate, env=env, timeout=280)

    # A future also keeps a failure, so that one hang does not cost every case its deadline.
    with ThreadPoolExecutor(1) as pool:
        yield lambda size, emulate: launch(size, emulate).result()


@pytest.mark.parametrize("case", PARITY, ids=str)
@pytest.mark.parametrize(("size", "emulate"), [(1, True), (2, True), (4, True), (8, True), (2, False)])
def test_every_rank_matches_transformers(on_ranks, expected, size, emulate, case):
    for results in on_ranks(size, emulate):
        assert_same_answers(results[case][0], expected)


@pytest.mark.parametrize("case", [*COUNTS, UNCAPTURED], ids=str)
def test_baselines_and_view_operands_match_transformers(on_ranks, expected, case):
    assert_same_answers(on_ranks(2, True)[1][case][0], expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_modes_are_bitwise_equal_on_two_ranks(on_ranks, strategy, dtype):
    first, *rest = (results[Case(mode, strategy, dtype)][0] for results in on_ranks(2, True) for mode in MODES)
    assert all(torch.equal(first, other) for other in rest)


@pytest.mark.parametrize("mode", ["safe", "auto"])
@pytest.mark.parametrize("size", [4, 8])
def test_modes_agree_within_the_stated_tolerance_on_more_ranks(on_ranks, size, mode):
    results = on_ranks(size, True)[0]
    torch.testing.assert_close(results[Case(mode, "fused")][0], results[Case("off", "fused")][0], rtol=0, atol=1e-5)
    rounded, baseline = (results[Case(name, "fused", "bfloat16")][0] for name in (mode, "off"))
    assert (rounded - baseline).norm() <= reference.BF16_TOLERANCE * baseline.norm()


def test_bf16_is_close_to_transformers(on_ranks, expected):
    error = (on_ranks(2, True)[0][Case("auto", "adaptive", "bfloat16")][0] - expected).norm() / expected.norm()
    assert reference.FP32_TOLERANCE < error < reference.BF16_TOLERANCE


@pytest.mark.parametrize("case", COUNTS, ids=str)
def test_exact_counts_of_a_decode_step(on_ranks, case):
    launches, collectives, outside_layers = COUNTS[case]
    for results in on_ranks(2, True):
        counts = results[case][1]
        assert (counts.launches, counts.collectives) == (launches * LAYERS + outside_layers, collectives * LAYERS + 2)


@pytest.mark.parametrize("emulate", [True, False])
def test_one_runner_serves_several_batch_shapes(on_ranks, model, emulate):
    for prompts, logits in zip(BATCHES, on_ranks(2, emulate)[0]["batches"], strict=True):
        assert_same_answers(logits, greedy_logits(model, prompts, 3))


def test_a_capture_survives_the_collector(on_ranks, expected):
    assert_same_answers(on_ranks(2, True)[0]["beside garbage"], expected)


@pytest.mark.parametrize("strategy", ["split", "fused"])
def test_every_all_reduce_gives_its_operand_up(folder, expected, strategy):
    def on_rank(comm):
        comm.all_reduce_donated, comm.all_reduce = comm.all_reduce, pytest.fail
        return Runner.load(folder, comm, ModelOptions(qk_norm=strategy)).generate(PROMPTS, STEPS).logits

    assert_same_answers(on_threads(on_rank, 2)[1], expected)


def test_a_shard_without_factors_runs_under_the_default_norm(folder, expected, caplog):
    def on_rank(comm):
        return Runner(Shard(Checkpoint(folder), comm.rank, 2), comm).generate(PROMPTS, STEPS).logits

    assert_same_answers(on_threads(on_rank, 2)[1], expected)
    assert "fused, not adaptive, because the shard was loaded without full_qk=True" in caplog.text


def test_where_a_factor_disagrees_adaptive_is_fused_and_replicated_refuses(folder, expected, caplog):
    def on_rank(comm):
        shard = Shard(Checkpoint(folder), comm.rank, 2, full_qk=True)
        if comm.rank:
            shard.layers[2].attention.qk_factor.register_forward_hook(lambda _, __, qk: (qk[0], qk[1] * 1.001))
        with pytest.raises(HpuTpError, match=r"cannot apply, because the factor of layer 2 differs .* by 0\.05%"):
            Runner(shard, comm, ModelOptions(qk_norm="replicated"))
        return Runner(shard, comm, ModelOptions(qk_norm="adaptive")).generate(PROMPTS, STEPS).logits

    for logits in on_threads(on_rank, 2):
        assert_same_answers(logits, expected)
    assert caplog.text.count("The q/k norm is fused, not adaptive, because the factor of layer 2") == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda runner: runner.prefill([]), "give 1 to max_batch=2"),
        (lambda runner: runner.prefill([[1]] * 3), "give 1 to max_batch=2"),
        (lambda runner: runner.prefill([[1], []]), "a prompt is empty"),
        (lambda runner: runner.prefill([[101]]), "outside the vocabulary"),
        (lambda runner: runner.prefill([[-1]]), "outside the vocabulary"),
        (lambda runner: runner.decode([1]), "0 prefilled prompts"),
        (lambda runner: runner.generate([[1, 2, 3]], 3), "5 tokens exceeds the KV cache"),
        (lambda runner: runner.generate([[1]], 0), "at least one"),
        (lambda runner: Runner(runner.shard, OneRank(), graphs=True), "HPU graphs need"),
    ],
)
def test_bad_requests_are_refused(folder, call, message):
    with pytest.raises(InputError, match=message):
        call(Runner.load(folder, OneRank(), ModelOptions(max_batch=2, max_length=4)))


def test_a_shard_must_suit_the_communicator_and_the_norm(folder):
    shard, comm = Shard(Checkpoint(folder), 0, 2), OneRank()
    with pytest.raises(InputError, match="the shard is for rank 0 of 2"):
        Runner(shard, comm)
    comm.size = 2
    with pytest.raises(InputError, match="full_qk=True"):
        Runner(shard, comm, ModelOptions(qk_norm="replicated"))
