import pytest
import torch

from hpu_tp import bridge
from hpu_tp.errors import InputError
from hpu_tp.models.checkpoint import Checkpoint
from hpu_tp.models.data_parallel import DataParallelRunner, Grid
from hpu_tp.models.minimax_m2 import ModelOptions
from hpu_tp.models.runner import Runner
from hpu_tp.models.shard import Shard
from hpu_tp.settings import Settings
from hpu_tp.tracing.groups import intercept_collectives
from tests.collectives.scheduling.support import COUNTING, launches_of, run_example
from tests.models.tiny import LAYERS, OneRank, assert_same_answers, greedy_logits
from tests.ranks import run_on_ranks

PROMPTS = [[100, 3, 57, 20, 88], [0, 64, 31], [9]]  # Too few for four replicas, and uneven for two.
STEPS = 3
OPTIONS = ModelOptions(qk_norm="fused", max_batch=3, max_length=8)
DISPATCHES = ("all_gather", "all_to_all")
# (TP size, mode, dispatch, expert_parallel)
AT_TWO = [(1, mode, dispatch, False) for mode in ("off", "safe", "auto") for dispatch in DISPATCHES]
AT_FOUR = [(1, "auto", "all_gather", False), (1, "safe", "all_to_all", False)]
AT_FOUR += [(2, "safe", "all_gather", True), (2, "auto", "all_to_all", False), (2, "off", "all_to_all", True)]


def generate(folder, cases):
    logits = {}
    for tp_size, mode, dispatch, expert_parallel in cases:
        grid = Grid.of_world(tp_size, Settings(mode=mode, chunk_bytes=128))
        runner = DataParallelRunner.load(folder, grid, OPTIONS, dispatch=dispatch, expert_parallel=expert_parallel)
        logits[tp_size, mode, dispatch, expert_parallel] = runner.generate(PROMPTS, STEPS).logits
    return logits


def examine(folder):
    seen = {"logits": generate(folder, AT_TWO), "launches": {}, "example": run_example("expert_parallel", folder)}
    hidden = torch.randn(2, 1, 32).to("hpu")
    for _, mode, dispatch, _ in AT_TWO:
        runner = DataParallelRunner.load(folder, Grid.of_world(1, Settings(mode=mode)), OPTIONS, dispatch=dispatch)
        moe = runner.model.layers[0].moe
        seen["launches"][mode, dispatch] = launches_of(lambda: moe(hidden).shape)  # noqa: B023

    calls = []
    runner = DataParallelRunner.load(folder, Grid.of_world(1, Settings(mode="auto")), OPTIONS)
    runner.prefill(PROMPTS)
    with intercept_collectives(lambda call, issue: (calls.append(call), issue())[1]):
        runner.decode([1, 2, 3])
    seen["gather outputs"] = [id(call.outputs[0]) for call in calls[:-1] if call.kind == "all_gather"]
    before = bridge.launches()
    runner.decode([1, 2, 3])
    seen["replayed launches"] = bridge.launches() - before

    calls.clear()
    narrow = DataParallelRunner.load(folder, Grid.of_world(2, Settings(wire="bf16")), OPTIONS, graphs=False)
    with intercept_collectives(lambda call, issue: (calls.append(call), issue())[1]):
        seen["narrowed logits"] = narrow.prefill(PROMPTS)
    seen["narrowed sums"] = [call.inputs[0].dtype for call in calls if call.kind == "all_reduce"]

    with pytest.raises(InputError, match="use a TP size that divides 2"):
        Grid.of_world(3)
    with pytest.raises(InputError, match="'ring' is not a way to dispatch"):
        DataParallelRunner(runner.shard, Grid(runner.model.comm, runner.replicas), dispatch="ring")
    return seen


@pytest.fixture(scope="module")
def expected(model):
    return greedy_logits(model, PROMPTS, STEPS)


@pytest.fixture(scope="module")
def seen(folder):
    return run_on_ranks(examine, 2, folder, env=COUNTING)


@pytest.mark.parametrize("case", AT_TWO, ids=str)
def test_two_replicas_answer_as_transformers_does(seen, expected, case):
    for rank in seen:
        assert_same_answers(rank["logits"][case], expected)


@pytest.mark.parametrize(("size", "emulate"), [(2, False), (4, False), (4, True)])
def test_other_layouts_answer_as_transformers_does(folder, expected, size, emulate):
    cases = AT_TWO if size == 2 else AT_FOUR
    for logits in run_on_ranks(generate, size, folder, cases, emulate=emulate):
        for case in cases:
            assert_same_answers(logits[case], expected)


def test_dispatch_and_combine_take_two_launches_and_safe_keeps_a_break_before_each(seen):
    gathering = {("off", "all_gather"): 5, ("safe", "all_gather"): 4, ("auto", "all_gather"): 2}
    exchanging = {("off", "all_to_all"): 2, ("safe", "all_to_all"): 4, ("auto", "all_to_all"): 2}
    assert [rank["launches"] for rank in seen] == [gathering | exchanging] * 2


def test_a_replayed_step_takes_two_launches_for_each_layer(seen):
    assert seen[0]["replayed launches"] == 2 * LAYERS + 2  # The final norm, and the gather of the logits.


def test_a_captured_graph_holds_one_set_of_gather_buffers(seen):
    outputs = seen[0]["gather outputs"]
    assert outputs == outputs[:3] * LAYERS


def test_the_bf16_wire_carries_activations_and_never_a_norm_variance(seen, expected):
    assert seen[0]["narrowed sums"] == [torch.bfloat16, *[torch.float32, torch.bfloat16, torch.bfloat16] * LAYERS]
    error = (seen[0]["narrowed logits"] - expected[:, 0]).abs().max()
    assert 0 < error < 2**-5 * expected.abs().max()


def test_the_example_prints_the_tokens_of_transformers(seen, model):
    tokens = greedy_logits(model, [[1, 2, 3], [4, 5]], 3).argmax(dim=-1).tolist()
    assert seen[0]["example"] == f"all_gather: {tokens}\nall_to_all: {tokens}\n"


def test_layouts_that_would_lose_experts_are_refused(folder):
    with pytest.raises(InputError, match="10 experts are too few for 11 replicas"):
        Shard(Checkpoint(folder), replicas=11)
    with pytest.raises(InputError, match="use a DataParallelRunner"):
        Runner(Shard(Checkpoint(folder), replicas=2), OneRank())
