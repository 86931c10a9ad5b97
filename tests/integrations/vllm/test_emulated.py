"""vLLM's own groups, parallel layers and models on the emulated device, through the plugin."""

import pytest
import torch

from hpu_tp.plans.plan import Plan, Site
from hpu_tp.plans.plan_file import save_plan
from hpu_tp.plans.sightings import FOLDER_VARIABLE, read_sightings
from tests.integrations.vllm import bare
from tests.integrations.vllm.checkpoints import LAYERS

COLLECTIVES = 2 * LAYERS + 2
# The gathered logits are rearranged after the last collective. In a runner that joins the sampler's launch.
TAIL = 1
# An HPU graph ends with the final norm, which without one joins the launch of the logits.
GRAPH_END = 1


def measure(checkpoint, env, logged=""):
    """The collectives of a step, and its launches when lazy and when replayed."""

    def use(config):
        return bare.emulated_steps(bare.load(config), config, checkpoint.sequences)

    ranks, log = bare.on_ranks(use, checkpoint.path, 2, env, emulate=True)
    assert logged in log
    for lazy, replay, _ in ranks:
        torch.testing.assert_close(
            torch.stack([lazy.logprobs, replay.logprobs]), checkpoint.logprobs, atol=1e-4, rtol=0
        )
    (counts,) = {(collectives, lazy.launches, replay.launches) for lazy, replay, collectives in ranks}
    return counts


def expected(collectives, launches):
    return collectives, launches + TAIL, launches + TAIL + GRAPH_END


@pytest.mark.parametrize(("strategy", "collectives"), [("replicated", COLLECTIVES), ("fused", COLLECTIVES + LAYERS)])
def test_minimax_takes_one_launch_per_collective_in_auto(checkpoint, strategy, collectives):
    env = {"HPU_TP_MODE": "auto", "HPU_TP_QK_NORM": strategy}
    assert measure(checkpoint(kv_heads=2), env) == expected(collectives, collectives)


@pytest.mark.parametrize("family", ["Llama", "Mixtral", "Qwen3Moe"])
def test_other_models_do_too_with_no_model_code(checkpoint, family):
    assert measure(checkpoint(family=family), {"HPU_TP_MODE": "auto"}) == expected(COLLECTIVES, COLLECTIVES)


@pytest.mark.parametrize(("mode", "views"), [("off", LAYERS), ("safe", 0)])
def test_safe_saves_the_third_launch_of_each_view(checkpoint, mode, views):
    """Each layer's MoE output is a view."""
    counts = measure(checkpoint(family="Mixtral"), {"HPU_TP_MODE": mode})
    assert counts == expected(COLLECTIVES, 2 * COLLECTIVES + views)


def test_a_plan_holds_for_its_model_and_no_other(checkpoint, tmp_path):
    llama = checkpoint(family="Llama")
    measure(llama, {"HPU_TP_MODE": "auto", FOLDER_VARIABLE: str(tmp_path)})  # As `hpu-tp tune` records the sites.
    seen = read_sightings(tmp_path)
    assert len(seen.sites) == COLLECTIVES
    sites = {name: Site("isolate", "test", "inferred") for name in seen.sites}
    (logits,) = [name for name in sites if name.startswith("logits_processor.py") and name.endswith("#1")]
    sites[logits] = Site("keep", "test", "inferred")
    plan = Plan(stack=seen.stacks[0], groups=sorted(seen.groups), models=sorted(seen.models), sites=sites)
    save_plan(plan, tmp_path / "plan.json")

    env = {"HPU_TP_PLAN": str(tmp_path / "plan.json")}
    assert measure(llama, env, logged="hpu_tp: mode auto, for Llama") == expected(COLLECTIVES, COLLECTIVES + 1)
    counts = measure(checkpoint(family="Mixtral"), env, logged="hpu_tp: mode safe (the plan does not fit), for Mixtral")
    assert counts == expected(COLLECTIVES, 2 * COLLECTIVES)
