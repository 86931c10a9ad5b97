"""The start-up checks of attention and MoE blocks, on models with faults, with edits, and with faults already fixed."""

from unittest.mock import patch

import pytest
import torch

from hpu_tp.integrations.vllm.hook_points import WrongAnswersError
from tools.runner.cases import SEVEN_EXPERTS
from tools.runner.checkpoints import LAYERS, TinyModel
from tools.runner.engines import EngineSetup, status_in
from tools.runner.forks import ForkFailedError

EXPERT_PARALLEL = {"enable_expert_parallel": True}
CHECKS = {
    "moe_routing": "each token reaches the right experts",
    "moe_reduction": "the experts' output is all-reduced once",
    "attention_sum": "the attention's output is all-reduced once",
}


def assert_checked(status):
    assert {name: status[name].why for name in CHECKS} == CHECKS


def minimax():
    from vllm_gaudi.models import minimax_m2

    return minimax_m2


def all_reduce(x):
    from vllm.distributed import tensor_model_parallel_all_reduce

    return tensor_model_parallel_all_reduce(x)


def unchanged(x):
    return x


def edit_attention(norm=None, qkv=unchanged, q=unchanged, v=unchanged, output=unchanged):
    def forward(self, positions, hidden_states):
        parts = qkv(self.qkv_proj(hidden_states)[0]).split([self.q_size, self.kv_size, self.kv_size], dim=-1)
        queries, keys = (norm or self.q_norm.forward_qk)(self.q_norm, self.k_norm, parts[0], parts[1])
        queries, keys = self.rotary_emb(positions, q(queries), keys)
        return output(self.o_proj(self.attn(queries, keys, v(parts[2])))[0])

    return patch.object(minimax().HpuMiniMaxM2Attention, "forward", forward)


def edit_moe(output):
    forward = minimax().HpuMiniMaxM2MoE.forward
    return patch.object(minimax().HpuMiniMaxM2MoE, "forward", lambda self, x: output(forward(self, x)))


def build_with(name, **changes):
    build = getattr(minimax(), name)
    return patch.object(minimax(), name, lambda *args, **options: build(*args, **options | changes))


def inline_norm(reduce):
    def normalise(q_norm, k_norm, q, k):
        return [
            x * torch.rsqrt(reduce(x.pow(2).mean(-1, keepdim=True)) + norm.variance_epsilon) * norm.weight
            for x, norm in ((q, q_norm), (k, k_norm))
        ]

    return normalise


def halve_v_and_add_three_faults():
    edit_attention(v=lambda x: x / 2, output=all_reduce).start()
    build_with("FusedMoE", use_grouped_topk=False, num_expert_group=None, topk_group=None).start()


def test_an_edit_is_kept_while_the_faults_around_it_are_corrected(own_engine, rig):
    model = TinyModel(seed=81, config=SEVEN_EXPERTS)
    for layer in rig.checkpoint(model).reference.model.layers:
        layer.self_attn.v_proj.weight /= 2
    served = own_engine(halve_v_and_add_three_faults, model=model, options=EXPERT_PARALLEL)

    assert served.generate().error < 1e-4
    assert all(served.status[name].on for name in ("whole_qk_norm", "attention_sum", "moe_routing", "expert_range"))
    assert served.status["qk_norm"] == (False, "HpuMiniMaxM2Attention.forward does more than the plain maths")


def fix_the_norm_and_the_range():
    from vllm_gaudi.ops.hpu_fused_moe import HPUUnquantizedFusedMoEMethod as Method

    process = Method.process_weights_after_loading

    def process_and_fix(method, layer):
        process(method, layer)
        layer.moe_op.experts_min, layer.moe_op.experts_max = [(0, 3), (4, 6)][layer.moe_config.ep_rank]

    Method.process_weights_after_loading = process_and_fix
    edit_attention(norm=inline_norm(lambda x: all_reduce(x) / 2)).start()


@pytest.mark.parametrize(("mode", "norms_all_reduces"), [("off", 2 * LAYERS), ("safe", 0)])
def test_corrections_do_no_harm_where_a_patch_has_made_them(own_engine, mode, norms_all_reduces):
    model = TinyModel(config=SEVEN_EXPERTS)
    served = own_engine(fix_the_norm_and_the_range, mode=mode, model=model, options=EXPERT_PARALLEL)

    assert served.generate().error < 1e-4
    assert served.decode_step().collectives == 2 * LAYERS + 2 + norms_all_reduces
    assert served.status["whole_qk_norm"] == (False, "the model's q/k norm already spans all ranks")


@pytest.mark.parametrize(
    ("quantization", "limit"),
    # Rounding the activations to FP8 alone gives about 0.07 here, and the wrong range about 0.3.
    [({"fp8": "block"}, 0.12), ({"fp8": "static"}, 0.12), ({"int4": True}, 0.02)],
    ids=["fp8", "compressed-tensors fp8", "compressed-tensors int4"],
)
def test_seven_quantized_experts_on_two_ranks(own_engine, quantization, limit):
    served = own_engine(fp32=False, model=TinyModel(config=SEVEN_EXPERTS, **quantization), options=EXPERT_PARALLEL)

    assert served.generate().typical_error < limit
    assert_checked(served.status)
    assert "The q/k norm is adaptive" in served.status["qk_norm"].why


def leave_out_the_last_expert():
    """As MAX_EXPERTS_PER_SLICE does to a count that it does not divide."""
    from vllm_gaudi.extension.ops import VllmMixtureOfExpertsOp as Op

    forward = Op.forward

    def shortened(op, x, chosen, shares, **options):
        return forward(op, x, chosen, shares * (chosen != op.experts_max), **options)

    return patch.object(Op, "forward", shortened)


def leave_out_the_experts_sum():
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

    return patch.object(MoERunner, "_maybe_reduce_final_output", lambda runner, x, *rest: x)


def for_few_tokens(edit):
    return lambda x: edit(x) if x.shape[1] == 1 else x


def for_many_tokens(edit):
    return lambda x: edit(x) if x.shape[1] > 256 else x


KEPT = "HpuMiniMaxM2Attention.forward does more than the plain maths"
WRONG_NORM = "does not normalise q and k over all heads"
EDITS = {
    "one more name": (lambda: edit_attention(q=torch.clone), "The q/k norm is adaptive"),
    "a clamp that few values reach": (lambda: edit_attention(qkv=lambda x: x.clamp(-500, 500)), KEPT),
    "a change to long prompts": (lambda: edit_attention(v=for_many_tokens(torch.neg)), KEPT),
    "a change to decode steps": (lambda: edit_attention(v=for_few_tokens(torch.neg)), KEPT),
    "a change to q": (lambda: edit_attention(q=lambda x: x * 1.01), WRONG_NORM),
    "a norm without its sum": (lambda: edit_attention(norm=inline_norm(unchanged)), WRONG_NORM),
    "a norm summed twice": (
        lambda: edit_attention(norm=inline_norm(lambda x: all_reduce(all_reduce(x)) / 2)),
        WRONG_NORM,
    ),
    "o_proj without its sum": (lambda: build_with("RowParallelLinear", reduce_results=False), "is never all-reduced"),
    "experts without their sum": (leave_out_the_experts_sum, "MoE is never all-reduced"),
    "experts summed twice": (lambda: edit_moe(all_reduce), "MoE is all-reduced twice"),
    "scaled experts": (lambda: edit_moe(lambda x: x * 1.2), "is not the sum of its experts' results"),
    "no routing bias": (lambda: build_with("FusedMoE", e_score_correction_bias=None), "does not choose or weigh"),
    "softmax": (lambda: build_with("FusedMoE", scoring_func="softmax"), "does not choose or weigh"),
    "raw shares": (lambda: build_with("FusedMoE", renormalize=False), "does not choose or weigh"),
    "a short range": (leave_out_the_last_expert, "does not compute exactly the experts that it holds"),
    "a wrong path for one token": (lambda: edit_moe(for_few_tokens(torch.neg)), "another result alone than in a batch"),
}


def load_with_each_edit(vllm_config):
    """Why each model is refused, or None."""
    from vllm.model_executor.model_loader import get_model

    refusals = []
    for edit, _ in EDITS.values():
        vllm_config.compilation_config.static_forward_context.clear()
        vllm_config.compilation_config.static_all_moe_layers.clear()
        try:
            with edit():
                get_model(vllm_config=vllm_config)
            refusals.append(None)
        except WrongAnswersError as error:
            refusals.append(str(error))
    return refusals


def test_an_edit_that_changes_a_value_is_kept_or_refused_on_all_ranks(rig):
    (refusals, on_other_rank), log = rig.on_ranks(EngineSetup(model=TinyModel(layers=1)), load_with_each_edit)
    statuses = map(status_in, log.split("hpu_tp: mode")[1:])

    assert refusals == on_other_rank
    for (name, (_, expected)), refusal in zip(EDITS.items(), refusals, strict=True):
        assert expected in (refusal or next(statuses)["qk_norm"].why), name


def write_out_the_wrong_norm():
    edit_attention(norm=inline_norm(unchanged)).start()


def test_a_refusal_stops_the_server_even_in_off(own_engine):
    with pytest.raises(ForkFailedError, match=f"WrongAnswersError: HpuMiniMaxM2Attention {WRONG_NORM}"):
        own_engine(write_out_the_wrong_norm, mode="off")


def test_dummy_weights_raise_no_alarm(own_engine):
    served = own_engine(fp32=False, model=TinyModel(layers=1, fp8="block"), options={"load_format": "dummy"})
    assert served.status["whole_qk_norm"].on
    assert "The q/k norm is adaptive" in served.status["qk_norm"].why
