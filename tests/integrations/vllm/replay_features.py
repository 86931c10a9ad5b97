"""Replay with other models and features. Each needs an engine, so they run only when this file is named."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests.integrations.vllm.test_replay import generate_with_replay
from tools.runner.checkpoints import LAYERS, PROMPTS, TinyModel

AUTO = {"mode": "auto", "lazy": False}
LLAMA = TinyModel("Llama")


def declined(feature):
    return (False, f"replay has not been tested with {feature}")


@pytest.mark.parametrize("family", ["Llama", "Mixtral", "Qwen3Moe"])
def test_other_families_are_replayed(own_engine, family):
    served = own_engine(**AUTO, tp=1, model=TinyModel(family))

    assert generate_with_replay(served).error < 1e-4
    assert "keeps the guards" not in served.log


def test_new_weights_are_used_at_once(own_engine, rig):
    def reload(worker, path):
        from safetensors.torch import load_file

        model = worker.model_runner.model.model
        # vLLM's loaders go by names, into which torch.compile has put its own.
        compiled = [(owner, *child) for owner in model.modules() for child in owner.named_children()]
        compiled = [(owner, name, child) for owner, name, child in compiled if "_orig_mod" in child._modules]
        for owner, name, child in compiled:
            setattr(owner, name, child._orig_mod)
        model.load_weights(load_file(f"{path}/model.safetensors").items())
        for owner, name, child in compiled:
            setattr(owner, name, child)

    served = own_engine(**AUTO, tp=1, model=LLAMA)
    before = generate_with_replay(served)
    served.checkpoint = rig.checkpoint(TinyModel("Llama", seed=1))
    served.on_workers(reload, served.checkpoint.path)
    after = generate_with_replay(served)

    assert after.error < 1e-4
    assert after.tokens != before.tokens


def test_lora(own_engine, tmp_path):
    def generate(llm, path):
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        sampling = SamplingParams(temperature=0, max_tokens=8, detokenize=False, ignore_eos=True)
        requests = [LoRARequest("one", 1, path), None]
        outputs = [llm.generate({"prompt_token_ids": PROMPTS[0]}, sampling, lora_request=each) for each in requests]
        return [list(output[0].outputs[0].token_ids) for output in outputs]

    served = own_engine(**AUTO, tp=1, model=LLAMA, options={"enable_lora": True, "max_lora_rank": 8})
    reference, weights = served.checkpoint.reference, {}
    projections = [reference.model.layers[index].self_attn.o_proj.weight for index in range(LAYERS)]
    kept = [weight.clone() for weight in projections]
    for index, weight in enumerate(projections):
        first, second = torch.randn(8, weight.shape[1]) / 8, torch.randn(weight.shape[0], 8) / 8
        name = f"base_model.model.model.layers.{index}.self_attn.o_proj"
        weights |= {f"{name}.lora_A.weight": first, f"{name}.lora_B.weight": second}
        weight += second @ first
    try:
        save_file(weights, tmp_path / "adapter_model.safetensors")
        (tmp_path / "adapter_config.json").write_text(
            json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]})
        )
        adapted, plain = served.call(generate, str(tmp_path))
        assert adapted == served.checkpoint.logprobs(PROMPTS[0], adapted).argmax(-1).tolist()
    finally:
        for weight, old in zip(projections, kept, strict=True):
            weight.copy_(old)

    assert plain == served.checkpoint.tokens[0] != adapted
    assert declined("LoRA") == served.status["replay"]


def test_speculative_decoding(own_engine):
    def generate(llm):
        from vllm import SamplingParams

        sampling = SamplingParams(temperature=0, max_tokens=8, detokenize=False, ignore_eos=True)
        return list(llm.generate({"prompt_token_ids": PROMPTS[0] * 2}, sampling)[0].outputs[0].token_ids)

    speculation = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2, "prompt_lookup_min": 1}
    served = own_engine(**AUTO, tp=1, model=LLAMA, options={"speculative_config": speculation})
    tokens = served.call(generate)

    assert tokens == served.checkpoint.logprobs(PROMPTS[0] * 2, tokens).argmax(-1).tolist()
    assert declined("speculative decoding") == served.status["replay"]


def test_data_parallelism(own_engine):
    served = own_engine(**AUTO, tp=1, dp=2, options={"enable_expert_parallel": True})

    assert served.generate().error < 1e-4
    assert declined("data parallelism") == served.status["replay"]


def test_pipeline_parallelism(own_engine):
    """vllm-gaudi's runner passes nothing from one stage to the next, so such an engine starts but cannot generate."""
    served = own_engine(**AUTO, tp=1, model=LLAMA, options={"pipeline_parallel_size": 2})
    assert declined("pipeline parallelism") == served.status["replay"]
