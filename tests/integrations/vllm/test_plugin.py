"""Turning the plugin on, and what it does with a vLLM or a model that is not as it expects."""

import contextlib
import importlib
import os
import random
import sys

import pytest
import torch

from tools.runner.checkpoints import LAYERS, PROMPTS, VOCABULARY
from tools.runner.engines import EngineSetup
from tools.runner.forks import ForkFailedError

LOADER = "vllm.model_executor.model_loader.utils"
SAFE = {"HPU_TP_MODE": "safe"}


@pytest.fixture
def in_vllm(rig):
    """Runs a function in a process that has imported vLLM, and returns its result and the log."""

    def run(function, env):
        with contextlib.closing(rig.template(lazy=True).fork(env)) as fork:
            return fork.call(function), fork.log

    return run


def hooks():
    from vllm import envs
    from vllm.platforms import current_platform

    initialize = importlib.import_module(LOADER).initialize_model
    return current_platform.get_device_communicator_cls(), initialize, set(envs.environment_variables)


def load_plugins():
    from vllm.plugins import load_general_plugins

    load_general_plugins()


@pytest.mark.parametrize("env", [{}, {"HPU_TP_MODE": " "}, {"HPU_TP_QK_NORM": "split"}])
def test_it_changes_nothing_unless_asked(in_vllm, env):
    def job():
        before = hooks()
        load_plugins()
        return hooks() == before and "hpu_tp.integrations.vllm" in sys.modules

    unchanged, log = in_vllm(job, env)
    assert unchanged
    assert ("hpu_tp ignores HPU_TP_QK_NORM: set HPU_TP_MODE=safe" in log) == ("HPU_TP_QK_NORM" in env)


@pytest.mark.parametrize(
    ("env", "communicator"),
    [
        (SAFE, "HpuTpHpuCommunicator"),
        ({"HPU_TP_PLAN": "plan.json", "HPU_TP_QK_NORM": "adaptive"}, "HpuTpHpuCommunicator"),
        ({"HPU_TP_MODE": " OFF\r", "HPU_TP_PLAN": "lost.json", "HPU_TP_QK_NORM": "mistyped"}, "HpuCommunicator"),
    ],
)
def test_a_mode_or_a_plan_turns_it_on_and_ray_workers_get_the_settings(in_vllm, env, communicator):
    def job():
        from vllm.ray.ray_env import get_env_vars_to_copy

        load_plugins()
        return hooks()[0], {name: os.environ[name] for name in get_env_vars_to_copy() if name in env}

    (path, copied), _ = in_vllm(job, env)
    assert (path.rpartition(".")[2], copied) == (communicator, env)


def test_a_mistyped_setting_stops_the_start(in_vllm):
    with pytest.raises(ForkFailedError, match=r"Did you mean HPU_TP_QK_NORM\?"):
        in_vllm(load_plugins, SAFE | {"HPU_TP_QKNORM": "fused"})


def test_the_methods_it_does_not_improve_are_the_platforms_own(engine):
    def use(worker):
        from vllm.distributed import get_tp_group

        group = get_tp_group()
        ours, x = group.device_communicator, (torch.arange(4.0) * (group.rank + 1)).to("hpu")
        public = [name for name in dir(ours.platform_class) if not name.startswith("_")]
        replaced = [name for name in public if getattr(type(ours), name) != getattr(ours.platform_class, name)]
        gathered = group.gather(x)
        return replaced, group.reduce_scatter(x, 0).tolist(), None if gathered is None else gathered.tolist()

    replaced = ["all_gather", "all_reduce", "gather"]
    assert engine().on_workers(use) == [(replaced, [0, 3], [0, 1, 2, 3, 0, 2, 4, 6]), (replaced, [6, 9], None)]


def test_a_missing_loader_hook_is_only_a_warning(in_vllm):
    def job():
        del importlib.import_module(LOADER).initialize_model
        load_plugins()

    assert f"leaves the model, with any fault that it has, alone, because {LOADER}.initial" in in_vllm(job, SAFE)[1]


def change_signatures():
    from vllm.distributed.parallel_state import GroupCoordinator
    from vllm_gaudi.distributed.device_communicators.hpu_communicator import HpuCommunicator

    all_reduce, broadcast = HpuCommunicator.all_reduce, GroupCoordinator.broadcast_tensor_dict
    HpuCommunicator.all_reduce = lambda self, input_, op="sum": all_reduce(self, input_)
    GroupCoordinator.broadcast_tensor_dict = lambda *args, **kwargs: broadcast(*args, **kwargs)


def test_unknown_hooks_are_left_alone_and_the_rest_is_kept(own_engine):
    served = own_engine(change_signatures, mode="auto")

    assert served.generate().error < 1e-4
    assert not served.status["collectives"].on
    assert "takes (self, input_, op), not (self, input_)" in served.status["collectives"].why
    assert not served.status["packed_broadcast"].on
    assert f"The q/k norm is adaptive in {LAYERS} layers" in served.status["qk_norm"].why


FusedMoE = tensor_model_parallel_all_reduce = None


def forward_that_reduces(self, hidden_states):
    scores = self.gate(hidden_states.view(-1, hidden_states.shape[-1]).to(torch.float32))[0]
    mixed = self.experts(hidden_states=hidden_states.view(-1, hidden_states.shape[-1]), router_logits=scores)
    return (tensor_model_parallel_all_reduce(mixed) if self.tp_size > 1 else mixed).view(hidden_states.shape)


def mapping_from_a_removed_method(self):
    return FusedMoE.make_expert_params_mapping(self, "w1", "w2", "w3", self.config.num_local_experts)


def add_the_faults_of_releases():
    global FusedMoE, tensor_model_parallel_all_reduce
    from vllm.distributed import tensor_model_parallel_all_reduce
    from vllm_gaudi.models.minimax_m2 import FusedMoE, HpuMiniMaxM2Model, HpuMiniMaxM2MoE

    HpuMiniMaxM2MoE.forward = forward_that_reduces  # As in 0.21.0.
    HpuMiniMaxM2Model.get_expert_mapping = mapping_from_a_removed_method  # As in 0.26.0.


@pytest.fixture(scope="module")
def corrected(rig):
    """With prefix caching, as vLLM has it by default."""
    setup = EngineSetup(mode="off", options={"enable_prefix_caching": True})
    with contextlib.closing(rig.start(setup, add_the_faults_of_releases)) as served:
        yield served


def test_even_off_corrects_the_moe_blocks(corrected):
    assert corrected.generate().error < 1e-4
    assert f"all-reduces the output of {LAYERS} MoE blocks twice" in corrected.status["moe_reduction"].why
    assert "cannot load its experts" in corrected.status["expert_mapping"].why


def generate_with_preemption(llm, prompts, free_blocks, reset_after):
    """Each answer, and for each resumption the number of tokens found in the cache and of those computed again."""
    from vllm import SamplingParams

    engine, answers, resumptions = llm.llm_engine, {}, []
    scheduler = engine.engine_core.engine_core.scheduler
    pool, schedule = scheduler.kv_cache_manager.block_pool, scheduler.schedule

    def schedule_and_note(*args):
        output = schedule(*args)
        cached = output.scheduled_cached_reqs
        for name, computed in zip(cached.req_ids, cached.num_computed_tokens, strict=True):
            if name in cached.resumed_req_ids:
                resumptions.append((computed, output.num_scheduled_tokens[name]))
        return output

    engine.reset_prefix_cache()
    taken = pool.get_new_blocks(pool.get_num_free_blocks() - free_blocks) if free_blocks else []
    scheduler.schedule = schedule_and_note
    sampling = SamplingParams(temperature=0, max_tokens=10, detokenize=False, ignore_eos=True)
    for index, prompt in enumerate(prompts):
        engine.add_request(str(index), {"prompt_token_ids": prompt}, sampling)
    for step in range(40):
        answers |= {output.request_id: list(output.outputs[0].token_ids) for output in engine.step()}
        if step == reset_after:
            engine.reset_prefix_cache(reset_running_requests=True)
    del scheduler.schedule
    pool.free_blocks(taken)
    return [answers[str(index)] for index in range(len(prompts))], resumptions


def random_prompts(seed, *lengths):
    """A random model soon repeats one token, which would hide a fault. With the seeds below it does not."""
    choose = random.Random(seed)
    return [choose.choices(range(VOCABULARY), k=length) for length in lengths]


@pytest.mark.parametrize(
    ("prompts", "free_blocks", "reset_after", "resumptions"),
    [
        pytest.param(random_prompts(12, 121, 124), 3, None, [(128, 4)], id="out of blocks"),
        pytest.param(random_prompts(7, 123, 124), 3, None, [(128, 2)], id="two tokens to compute again"),
        pytest.param(PROMPTS, None, 3, [(0, 14)] * 2, id="reset of the cache"),
    ],
)
def test_even_off_resumes_a_preempted_request_where_it_was(corrected, prompts, free_blocks, reset_after, resumptions):
    answers, resumed = corrected.call(generate_with_preemption, prompts, free_blocks, reset_after)

    assert resumed == resumptions
    for prompt, tokens in zip(prompts, answers, strict=True):
        assert len(tokens) == 10
        assert tokens == corrected.checkpoint.logprobs(prompt, tokens).argmax(-1).tolist()
    assert corrected.status["resumed_requests"].on


def generate_with_a_short_step(llm, prompts, settings, reset_after=None):
    """Each request's output. Only the first is scheduled in one step, as happens with priority scheduling."""
    from vllm import SamplingParams

    engine, outputs = llm.llm_engine, {}
    scheduler = engine.engine_core.engine_core.scheduler
    budget = scheduler.max_num_scheduled_tokens
    for index, (prompt, each) in enumerate(zip(prompts, settings, strict=True)):
        sampling = SamplingParams(temperature=0, max_tokens=10, detokenize=False, ignore_eos=True, **each)
        engine.add_request(str(index), {"prompt_token_ids": prompt}, sampling)
    for step in range(20):
        outputs |= {output.request_id: output for output in engine.step()}
        scheduler.max_num_scheduled_tokens = 1 if step == 0 else budget
        if step == reset_after:
            engine.reset_prefix_cache(reset_running_requests=True)
    return [(list(out.outputs[0].token_ids), len(out.prompt_logprobs or ())) for _, out in sorted(outputs.items())]


def test_even_off_takes_back_a_request_that_sat_out_a_step(corrected):
    prompts = random_prompts(3, 20, 21, 22)
    answers = corrected.call(generate_with_a_short_step, prompts, [{"prompt_logprobs": 1}] * 3, 4)

    for prompt, (tokens, prompt_logprobs) in zip(prompts, answers, strict=True):
        assert (len(tokens), prompt_logprobs) == (10, len(prompt))
        assert tokens == corrected.checkpoint.logprobs(prompt, tokens).argmax(-1).tolist()


@pytest.mark.parametrize("reset_after", [None, 4])
def test_even_off_penalises_the_output_so_far(corrected, reset_after):
    prompts, penalties = random_prompts(3, 20, 21, 22), [2.0, 0.0, 0.5]
    settings = [{"frequency_penalty": penalty} for penalty in penalties]
    answers = corrected.call(generate_with_a_short_step, prompts, settings, reset_after)

    for prompt, penalty, (tokens, _) in zip(prompts, penalties, answers, strict=True):
        chosen = torch.nn.functional.one_hot(torch.tensor(tokens), VOCABULARY)
        scores = corrected.checkpoint.logprobs(prompt, tokens) - penalty * (chosen.cumsum(0) - chosen)
        assert len(tokens) == 10
        assert tokens == scores.argmax(-1).tolist()
