"""Turning the plugin on, and what it does with a vLLM or a model that is not as it expects."""

import contextlib
import importlib
import os
import sys

import pytest
import torch

from hpu_tp.checks.runner.checkpoints import LAYERS
from hpu_tp.checks.runner.forks import ForkFailedError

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
    assert "It leaves the collectives alone, because" in served.log_line
    assert "takes (self, input_, op), not (self, input_)" in served.log_line
    assert "It leaves broadcast_tensor_dict alone, because" in served.log_line
    assert f"The q/k norm is adaptive in {LAYERS} layers" in served.log_line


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


def test_even_off_corrects_the_moe_blocks(own_engine):
    served = own_engine(add_the_faults_of_releases, mode="off")

    assert served.generate().error < 1e-4
    assert f"all-reduces the output of {LAYERS} MoE blocks twice" in served.log_line
    assert "cannot load its experts" in served.log_line
