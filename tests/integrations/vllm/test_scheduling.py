"""The plugin's metadata broadcast, MoE dispatch and wire precision, on vLLM's own groups and the emulated device."""

import sys
import types

import pytest
import torch
import torch.distributed as dist
from vllm.distributed import broadcast_tensor_dict, get_dp_group, get_ep_group, get_tp_group, parallel_state
from vllm.lora.request import LoRARequest

from hpu_tp import bridge
from hpu_tp.tracing.groups import intercept_collectives
from tests.integrations.vllm import bare
from tests.integrations.vllm.checkpoints import LAYERS


def counted(function):
    before = bridge.launches()
    result = function()
    return result, bridge.launches() - before


def step_metadata():
    values = {f"ids {n}": torch.arange(n, 2 * n + 1) for n in range(4)} | {"usage": torch.arange(3.0).bfloat16()}
    return values, {"lora_requests": {LoRARequest("adapter", 1, "folder")}, "lengths": (3, 4), "bias": None}


def broadcast_metadata():
    tensors, others = step_metadata()
    sent = {name: x.to("hpu") for name, x in tensors.items()} | others if dist.get_rank() == 0 else None
    assert broadcast_tensor_dict(sent and {}, src=0) == {}  # It stops the workers' loop.
    received, launches = counted(lambda: broadcast_tensor_dict(sent, src=0))
    assert list(received) == [*tensors, *others]
    assert {name: received[name] for name in others} == others
    for name, expected in tensors.items():
        assert received[name].device.type == "hpu"
        torch.testing.assert_close(received[name].cpu(), expected, rtol=0, atol=0)
    return launches


def add_gaudi_modules():
    """What the plugin expects of vllm-gaudi. The TP group stands in for the DP and EP groups."""
    parallel_state._DP = parallel_state._EP = group = get_tp_group()

    def dispatch_tensor(input, output=None, is_sequence_parallel=False):
        output = input.new_empty(2 * len(input), input.shape[1]) if output is None else output
        dist.all_gather_into_tensor(output, input, group=get_dp_group().device_group)
        return output

    def combine(hidden_states, is_sequence_parallel=False):
        bridge.mark_step()
        share = hidden_states.new_empty(len(hidden_states) // 2, hidden_states.shape[1])
        dist.reduce_scatter_tensor(share, hidden_states, group=get_dp_group().device_group)
        return share

    group.device_communicator.combine = combine
    for name in ("vllm_gaudi.v1.worker.hpu_dp_utils", "vllm_gaudi.ops.hpu_fused_moe"):
        module = sys.modules[name] = types.ModuleType(name)
        vars(module).update(dispatch_tensor=dispatch_tensor, get_hpu_dp_metadata=lambda: None)
    return module


def run_moe(methods):
    """Two layers that share their gather buffers. Expert r multiplies the tokens that chose it by r + 1."""
    rank = dist.get_rank()
    tokens = torch.arange(12.0).view(3, 4) + 20 * rank
    ids, weights = torch.tensor([[rank], [0], [1]]), torch.tensor([[0.5], [2.0], [rank + 3.0]])
    buffers = [x.new_empty(6, x.shape[1], device="hpu") for x in (tokens, ids, weights)]
    x, *routing = (x.to("hpu") for x in (tokens, ids, weights))

    def layer(x):
        inputs = [(x * 2).view(-1, 4), *(each + 0 for each in routing)]
        x, chosen, shares = (methods.dispatch_tensor(*pair, False) for pair in zip(inputs, buffers, strict=True))
        return get_ep_group().combine(x * shares * (chosen == rank) * (rank + 1), False)

    result, launches = counted(lambda: layer(layer(x)))
    assert torch.equal(result.cpu(), tokens * (2 * weights * (ids + 1)) ** 2)
    return launches / 2


@pytest.mark.parametrize(
    ("mode", "route", "broadcasts", "moe"),
    [("off", "", [5, 5], 6), ("safe", "", [2, 3], 4), ("auto", "queue", [2, 3], 2)],
)
def test_metadata_and_dispatch_take_fewer_launches(checkpoint, mode, route, broadcasts, moe):
    def use(config):
        methods = add_gaudi_modules()
        bare.load(config)
        return broadcast_metadata(), run_moe(methods)

    env = {"HPU_TP_MODE": mode, "HPU_TP_BROADCAST": route}
    ranks, log = bare.on_ranks(use, checkpoint(family="Mixtral").path, 2, env, emulate=True)
    assert ranks == [(launches, moe) for launches in broadcasts]
    assert ("its three gathers share a launch" in log) == (mode != "off")


def test_the_bf16_wire_spares_the_norm_variances(checkpoint):
    minimax = checkpoint(kv_heads=2)

    def use(config):
        model, sums = bare.load(config), []

        def note(call, issue):
            if call.kind == "all_reduce":
                sums.append(call.inputs[0].dtype)
            return issue()

        with intercept_collectives(note):
            return bare.emulated_steps(model, config, minimax.sequences)[0].logprobs, sums

    env = {"HPU_TP_MODE": "safe", "HPU_TP_QK_NORM": "fused", "HPU_TP_WIRE": "bf16"}
    ((logprobs, sums), _), log = bare.on_ranks(use, minimax.path, 2, env, emulate=True)
    assert "rounded to bf16" in log
    assert sums[: 1 + 3 * LAYERS] == [torch.bfloat16, *[torch.float32, torch.bfloat16, torch.bfloat16] * LAYERS]
    assert 0 < (logprobs - minimax.logprobs[0]).abs().median() < 2**-5
