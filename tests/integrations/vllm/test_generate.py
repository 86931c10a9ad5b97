"""LLM.generate on a real engine, against transformers."""

import functools

import pytest
import torch

from tests.integrations.vllm.checkpoints import LAYERS, NEW_TOKENS, PROMPTS
from tests.integrations.vllm.engines import generate, greedy, with_engine

# 2 * LAYERS + 2 collectives are the embedding, each layer's o_proj and MoE, and the logits.
FLOOR = 2 * LAYERS + 2
NORM_COLLECTIVES = {"split": (2, 2), "fused": (1, 1), "replicated": (0, 0), "adaptive": (1, 0)}  # prefill, decode


def asking_for(strategy):
    # A decode step has 2 tokens and the prefill has 22, so `adaptive` takes both of its paths.
    return {"HPU_TP_MODE": "safe", "HPU_TP_QK_NORM": strategy, "HPU_TP_QK_NORM_TOKENS": "4"}


def expected_logprobs(checkpoint):
    return checkpoint.logprobs[:, len(PROMPTS[0]) - 1 : -1]


def assert_matches(generation, tokens, logprobs, record_property):
    record_property("error", (generation.logprobs - logprobs).abs().max().item())
    assert generation.tokens == tokens
    torch.testing.assert_close(generation.logprobs, logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("strategy", NORM_COLLECTIVES)
@pytest.mark.parametrize(("tp", "kv_heads"), [(2, 4), (4, 2)])
def test_each_strategy_matches_transformers(checkpoint, tp, kv_heads, strategy, record_property):
    model = checkpoint(kv_heads=kv_heads)
    generation = generate(model, tp, asking_for(strategy))

    assert_matches(generation, model.tokens, expected_logprobs(model), record_property)
    prefill, decode = (FLOOR + count * LAYERS for count in NORM_COLLECTIVES[strategy])
    assert generation.collectives == [prefill] + [decode] * (NEW_TOKENS - 1)
    (summary,) = [line for line in generation.log.splitlines() if "hpu_tp: mode safe" in line]
    assert "Worker_TP0" in summary
    assert f"The q/k norm is {strategy} in {LAYERS} layers: {decode - FLOOR} all-reduces per forward pass" in summary


@pytest.fixture(scope="module")
def alone(checkpoint):
    """A checkpoint's own result at TP=1, without the plugin."""
    return functools.cache(lambda fp8, dtype: generate(checkpoint(fp8=fp8), 1, {}, dtype=dtype))


@pytest.mark.parametrize(
    ("fp8", "tp", "strategy"),
    [("block", 2, "replicated"), ("block", 4, "adaptive"), ("channel", 2, "adaptive"), ("channel", 4, "replicated")],
)
def test_fp8_matches_its_own_result_at_tp_1(checkpoint, alone, fp8, tp, strategy, record_property):
    model, reference = checkpoint(fp8=fp8), alone(fp8, "float32")
    generation = generate(model, tp, asking_for(strategy))

    assert_matches(generation, reference.tokens, reference.logprobs, record_property)
    torch.testing.assert_close(generation.logprobs, expected_logprobs(model), atol=1e-4, rtol=0)
    assert generation.collectives[-1] == FLOOR


@pytest.mark.parametrize(("fp8", "strategy"), [(None, "adaptive"), ("block", "fused"), ("block", "replicated")])
def test_bf16_is_as_close_to_fp32_as_at_tp_1(checkpoint, alone, fp8, strategy, record_property):
    """Rounding may change a token and all that follow, so this compares the first token's distribution."""
    model = checkpoint(fp8=fp8)
    sharded, single = generate(model, 2, asking_for(strategy), dtype="bfloat16"), alone(fp8, "bfloat16")

    error, single_error = ((run.logprobs - expected_logprobs(model))[:, 0].abs().mean() for run in (sharded, single))
    record_property("error", (error.item(), single_error.item()))
    assert error < 2 * single_error < 0.1


def test_reloading_weights_fills_the_replicated_projection(checkpoint, record_property):
    model = checkpoint(kv_heads=2)

    def reload_then_generate(llm):
        llm.collective_rpc("spoil_projections")
        llm.collective_rpc("reload_weights")
        return greedy(llm)

    options = {"skip_tokenizer_init": True, "max_logprobs": -1}
    (tokens, logprobs, _), _ = with_engine(reload_then_generate, model.path, 2, asking_for("adaptive"), **options)
    assert tokens == model.tokens
    torch.testing.assert_close(logprobs, expected_logprobs(model), atol=1e-4, rtol=0)
