"""The plugin's metadata broadcast, MoE dispatch, wire precision and profiler counters."""

import json

import pytest
import torch
import torch.distributed as dist

from hpu_tp import bridge
from hpu_tp.tracing.groups import intercept_collectives
from tests.integrations.vllm.manual import ROOT
from tools.runner.checkpoints import LAYERS, PROMPTS

DATA_PARALLEL = {"tp": 1, "dp": 2, "options": {"enable_expert_parallel": True}}


def broadcast_metadata(worker):
    from vllm.distributed import broadcast_tensor_dict
    from vllm.lora.request import LoRARequest

    tensors = {f"ids {n}": torch.arange(n, 2 * n + 1) for n in range(4)} | {"usage": torch.arange(3.0).bfloat16()}
    others = {"lora_requests": {LoRARequest("adapter", 1, "folder")}, "lengths": (3, 4), "bias": None}
    sent = {name: x.to("hpu") for name, x in tensors.items()} | others if dist.get_rank() == 0 else None
    assert broadcast_tensor_dict(sent and {}, src=0) == {}  # It stops the loop of the fork's workers.
    kinds = []
    with intercept_collectives(lambda call, issue: (kinds.extend(not x.is_cpu for x in call.outputs), issue())[1]):
        received = broadcast_tensor_dict(sent, src=0)
    assert list(received) == [*tensors, *others]
    assert {name: received[name] for name in others} == others
    for name, expected in tensors.items():
        assert received[name].device.type == "hpu"
        torch.testing.assert_close(received[name].cpu(), expected, rtol=0, atol=0)
    return sum(kinds)


@pytest.mark.parametrize(("mode", "broadcasts"), [("off", 5), ("safe", 2), ("auto", 2)])
def test_metadata_takes_one_device_broadcast_for_each_dtype(engine, mode, broadcasts):
    assert engine(mode=mode).on_workers(broadcast_metadata) == [broadcasts] * 2


def test_the_gathers_of_a_dispatch_share_a_launch(own_engine):
    served = own_engine(mode="auto", **DATA_PARALLEL)

    assert served.generate().error < 1e-4
    assert "its three gathers share a launch" in served.status["grouped_dispatch"].why
    assert served.decode_step() == (2 * LAYERS + 5, 4 * LAYERS)


def test_even_off_corrects_the_dispatch_buffers_of_tensor_and_data_parallelism(own_engine):
    served = own_engine(mode="off", **DATA_PARALLEL | {"tp": 2})

    assert served.generate(new_tokens=3).error < 1e-4
    assert "buffers for the experts' output are too small" in served.status["dispatch_buffers"].why


def forget_dispatch_tensor():
    """vllm-gaudi 0.11.2 has none."""
    from vllm_gaudi.v1.worker import hpu_dp_utils

    del hpu_dp_utils.dispatch_tensor


def test_an_unknown_dispatch_is_left_alone(own_engine):
    served = own_engine(forget_dispatch_tensor, mode="auto", **DATA_PARALLEL)

    assert served.generate().error < 1e-4
    assert not served.status["grouped_dispatch"].on
    assert served.decode_step() == (6 * LAYERS + 5, 4 * LAYERS)


def change_the_second_ranks_combine():
    from vllm_gaudi.distributed.device_communicators.hpu_communicator import HpuCommunicator

    stock = HpuCommunicator.combine

    def combine(self, hidden_states, is_sequence_parallel=False):
        share = stock(self, hidden_states, is_sequence_parallel)
        return share if share.shape[1] == 256 else share + dist.get_rank()  # A wrong model would not start at all.

    HpuCommunicator.combine = combine


def test_a_combine_that_does_something_else_is_left_alone_on_all_ranks(own_engine):
    served = own_engine(change_the_second_ranks_combine, mode="auto", **DATA_PARALLEL)

    assert served.status["grouped_dispatch"].why.startswith("on rank 1, vllm-gaudi's dispatch and combine gave other")


@pytest.fixture(scope="module")
def narrow(engine):
    env = {"HPU_TP_WIRE": "bf16", "HPU_TP_BROADCAST": "gloo", "VLLM_PROFILER_ENABLED": "true"}
    env["HPU_TP_PLAN"] = str(ROOT / "tests/plans/stored/plan-1.json")  # It is of another stack, so `safe` runs.
    return engine(mode="auto", qk_norm="fused", env=env, options={"enforce_eager": True})


def test_the_log_line_says_that_a_plan_does_not_fit(narrow):
    assert narrow.log_line.startswith("hpu_tp: mode safe (the plan does not fit), for HpuMiniMaxM2ForCausalLM at TP=2.")
    assert not (narrow.status["plan"].on or narrow.status["graph_breaks"].on)
    assert "plan-1.json does not fit: it was verified with" in narrow.status["plan"].why


def test_the_bf16_wire_spares_the_norm_variances(narrow):
    def listen(worker):
        worker.sums = []
        worker.listening = intercept_collectives(
            lambda call, issue: (worker.sums.append(call.inputs[0].dtype), issue())[1]
        )
        worker.listening.__enter__()

    narrow.on_workers(listen)
    answers = narrow.generate(PROMPTS[:1], 2)
    sums, _ = narrow.on_workers(lambda worker: (worker.listening.__exit__(None, None, None), worker.sums)[1])

    assert "rounded to bf16" in narrow.status["collectives"].why
    assert sums[: 1 + 3 * LAYERS] == [torch.bfloat16, *[torch.float32, torch.bfloat16, torch.bfloat16] * LAYERS]
    assert 1e-4 < answers.typical_error < 2**-5


def test_metadata_can_take_another_route(narrow):
    assert narrow.on_workers(broadcast_metadata) == [2] * 2


def test_our_counters_reach_the_runners_profiler(narrow):
    def record_twice(worker):
        from vllm.distributed import tensor_model_parallel_all_reduce

        profiler, events = worker.model_runner.profiler, []
        profiler._dump_with_sep = lambda event: events.append(json.loads(json.dumps(event))["args"])
        profiler.record_counter(0, {"batch_size": 1})
        tensor_model_parallel_all_reduce(torch.ones(4).to("hpu"))
        bridge.synchronize()
        profiler.record_counter(1, {"batch_size": 3})
        del profiler._dump_with_sep
        return {name: count - events[0][name] for name, count in events[1].items()}

    expected = {"batch_size": 2, "hpu_tp_collectives_issued": 1, "hpu_tp_bytes_issued": 16}
    assert narrow.on_workers(record_twice) == [expected] * 2
