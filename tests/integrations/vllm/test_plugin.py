"""The plugin's hooks, on the real vLLM. Each test runs in a process of its own, since the hooks stay."""

import os
import sys

import pytest
import torch
from vllm import envs
from vllm.distributed import get_tp_group
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.model_executor.model_loader import base_loader, get_model
from vllm.model_executor.models.minimax_m2 import MiniMaxM2Attention
from vllm.platforms import current_platform
from vllm.platforms.interface import Platform
from vllm.plugins import load_general_plugins
from vllm.ray.ray_env import get_env_vars_to_copy

from hpu_tp.errors import HpuTpError
from tests.integrations.vllm import bare
from tests.integrations.vllm.platform.communicator import MarkingCommunicator
from tests.integrations.vllm.processes import run_forked

SAFE = {"HPU_TP_MODE": "safe"}


def hooks():
    return current_platform.get_device_communicator_cls(), base_loader.initialize_model, set(envs.environment_variables)


def error_of(action):
    try:
        action()
    except HpuTpError as error:
        return str(error)
    return "no error"


@pytest.mark.parametrize(
    "env", [{}, {"HPU_TP_MODE": " OFF "}, {"HPU_TP_MODE": "off", "HPU_TP_PLAN": "p.json"}, {"HPU_TP_QK_NORM": "split"}]
)
def test_it_changes_nothing_unless_asked(env):
    def job():
        before = hooks()
        load_general_plugins()
        return hooks() == before and "hpu_tp.integrations.vllm" in sys.modules

    (unchanged,), log = run_forked([job], env)
    assert unchanged
    assert ("hpu_tp ignores HPU_TP_QK_NORM: set HPU_TP_MODE=safe" in log) == ("HPU_TP_QK_NORM" in env)


@pytest.mark.parametrize("env", [SAFE, {"HPU_TP_PLAN": "plan.json"}])
def test_a_mode_or_a_plan_turns_it_on_and_ray_workers_get_the_settings(env):
    def job():
        load_general_plugins()
        # vLLM's Ray executor and its data-parallel actors copy these to the workers.
        copied = {name: os.environ[name] for name in get_env_vars_to_copy() if name in os.environ}
        return hooks()[0], {name: value for name, value in copied.items() if name.startswith("HPU_TP_")}

    env = env | {"HPU_TP_QK_NORM": "adaptive"}
    ((communicator, copied),), _ = run_forked([job], env)
    assert communicator == "hpu_tp.integrations.vllm.communicator.HpuTpMarkingCommunicator"
    assert copied == env


def test_a_mistyped_setting_stops_the_start():
    (error,), _ = run_forked([lambda: error_of(load_general_plugins)], SAFE | {"HPU_TP_QKNORM": "fused"})
    assert "Did you mean HPU_TP_QK_NORM?" in error


def without_the_platform_hook():
    del type(current_platform).get_device_communicator_cls, Platform.get_device_communicator_cls


def without_the_loader_hook():
    del base_loader.initialize_model


@pytest.mark.parametrize(
    ("change", "named"),
    [(without_the_platform_hook, "get_device_communicator_cls"), (without_the_loader_hook, "initialize_model")],
)
def test_a_moved_hook_point_is_a_start_up_error_and_patches_nothing(change, named):
    def job():
        change()
        before = dict(vars(type(current_platform))), dict(vars(base_loader)), set(envs.environment_variables)
        error = error_of(load_general_plugins)
        return error, before == (vars(type(current_platform)), vars(base_loader), set(envs.environment_variables))

    ((error, unchanged),), _ = run_forked([job], SAFE)
    assert error.startswith("hpu_tp cannot hook into vLLM 0.28.0: ")
    assert f"{named} is missing" in error
    assert error.endswith("or set HPU_TP_MODE=off")
    assert unchanged


def test_a_changed_signature_is_a_start_up_error():
    def job():
        MarkingCommunicator.all_reduce = lambda self, input_, op="sum": input_
        load_general_plugins()
        return error_of(current_platform.get_device_communicator_cls)

    (error,), _ = run_forked([job], SAFE)
    assert "takes (self, input_, op), not (self, input_)" in error


def test_the_methods_it_does_not_improve_are_the_platforms_own(checkpoint):
    def use(config):
        group = get_tp_group()
        x = torch.arange(4.0) * (group.rank + 1)
        kind = type(group.device_communicator)
        replaced = [name for name in dir(MarkingCommunicator) if getattr(kind, name) != getattr(kind.__mro__[2], name)]
        public = [name for name in replaced if not name.startswith("_")]
        return public, group.reduce_scatter(x, 0).tolist(), group.gather(x)

    ranks, _ = bare.on_ranks(use, checkpoint(kv_heads=2).path, 2, SAFE)
    assert [public for public, _, _ in ranks] == [["all_gather", "all_reduce", "gather"]] * 2
    assert [share for _, share, _ in ranks] == [[0, 3], [6, 9]]
    assert ranks[0][2].tolist() == [0, 1, 2, 3, 0, 2, 4, 6]
    assert ranks[1][2] is None


def gated_forward(self, positions, hidden_states):
    return self.o_proj(self.output_gate(hidden_states))


@pytest.fixture(scope="module")
def refusals(checkpoint):
    def use(config):
        cases = {
            "lora": (config, "lora_config", object()),
            "inc": (os, "environ", os.environ | {"QUANT_CONFIG": "maxabs.json"}),
            "quantization": (config.model_config, "quantization", "awq"),
            "load format": (config.load_config, "load_format", "sharded_state"),
            "forward": (MiniMaxM2Attention, "forward", gated_forward),
            "communicator": (get_tp_group(), "device_communicator", object.__new__(DeviceCommunicatorBase)),
        }
        errors = {}
        for name, change in cases.items():
            config.compilation_config.static_forward_context.clear()
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(*change)
                errors[name] = error_of(lambda: get_model(vllm_config=config))
        return errors

    return bare.on_ranks(use, checkpoint(kv_heads=2).path, 2, SAFE | {"HPU_TP_QK_NORM": "replicated"})[0][0]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("lora", "HPU_TP_QK_NORM=replicated does not work with LoRA: use HPU_TP_QK_NORM=fused"),
        ("inc", "does not work with Intel Neural Compressor"),
        ("quantization", "does not work with awq quantization"),
        ("load format", "does not work with the sharded_state load format"),
        ("forward", "MiniMaxM2Attention.forward does more than the versions it knows (output_gate)"),
        ("communicator", "the tensor-parallel group uses DeviceCommunicatorBase"),
    ],
)
def test_what_would_give_a_wrong_model_is_refused_before_its_weights_load(refusals, case, message):
    assert message in refusals[case]
