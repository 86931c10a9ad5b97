"""MiniMax-M2 on the whole of vllm-gaudi, against transformers."""

import pytest
import torch

from hpu_tp.checks.runner.checkpoints import LAYERS

BOTH_MODES = pytest.mark.parametrize("lazy", [True, False], ids=["lazy", "compile"])
# The embedding, each layer's o_proj and MoE, and the logits.
FEWEST_COLLECTIVES = 2 * LAYERS + 2


@BOTH_MODES
@pytest.mark.parametrize("mode", ["off", "safe", "auto"])
def test_log_probabilities_are_transformers_own(engine, mode, lazy):
    served = engine(mode=mode, lazy=lazy)
    answers = served.generate()

    assert answers.tokens == served.checkpoint.tokens
    assert answers.error < 1e-4
    (line,) = served.log_line.splitlines()
    assert line.startswith(f"hpu_tp: mode {mode}, for HpuMiniMaxM2ForCausalLM at TP=2.")
    assert "It leaves" not in line


@BOTH_MODES
def test_auto_equals_safe_bit_for_bit_in_bf16(engine, lazy):
    safe, auto = (engine(mode=mode, lazy=lazy, fp32=False) for mode in ("safe", "auto"))
    expected, answers = safe.generate(), auto.generate()

    assert auto.on_workers(lambda worker: worker.model_config.dtype) == [torch.bfloat16] * 2
    assert answers.tokens == expected.tokens
    assert torch.equal(answers.logprobs, expected.logprobs)


@pytest.mark.parametrize(
    ("mode", "launches", "collectives"),
    [
        ("off", 7 * LAYERS + 9, FEWEST_COLLECTIVES + LAYERS),
        ("safe", 4 * LAYERS + 9, FEWEST_COLLECTIVES),
        ("auto", 2 * LAYERS + 7, FEWEST_COLLECTIVES),
    ],
)
def test_the_launches_of_a_whole_lazy_decode_step(engine, mode, launches, collectives):
    assert engine(mode=mode).decode_step() == (launches, collectives)
