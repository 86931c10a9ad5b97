"""Replay with other models and features, bit for bit. They are slow, and run only when this file is named."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests.integrations.vllm.families import FAMILIES, IMAGE_PROMPT, LLAMA, WITH_IMAGES
from tests.integrations.vllm.test_replay import generate_with_replay
from tools.runner.checkpoints import PROMPTS, TinyModel
from tools.traffic import check
from tools.traffic.player import play
from tools.traffic.requests import make_requests

UNPADDED_PROMPTS = [(prompt * 12)[:128] for prompt in PROMPTS]


def counts(worker):
    from hpu_tp.replay import replayer_of

    replayer = replayer_of(worker.model_runner.get_model())
    return replayer.steps, replayer.replayed_steps, replayer.fallbacks, replayer.failed_audits, replayer.why_not


def in_both_modes(own_engine, work, **fields):
    """What `work(engine)` returns in `auto`, once that has equalled `safe` with a third of its steps replayed."""
    results = []
    for mode in ("auto", "safe"):
        served = own_engine(**{"mode": mode, "lazy": False, "tp": 1} | fields)
        results.append(work(served))
        if mode == "auto":
            for steps, replayed, fallbacks, failed_audits, why_not in served.on_workers(counts):
                print(f"{replayed} of {steps} steps were replayed, with {fallbacks} fallbacks")
                assert replayed > steps / 3, why_not
                assert (failed_audits, why_not) == (0, None)
        served.close()
    assert results[0] == results[1]
    return results[0]


def logprobs_in(outputs):
    return [{token: it.logprob for token, it in row.items()} for row in outputs[0].outputs[0].logprobs]


def answers(served, prompts=PROMPTS):
    def generate(llm):
        from tools.runner import inside

        return [inside.generate(llm, prompts, tokens)[1].tolist() for tokens in (4, 4, 12)]

    return served.call(generate)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family(own_engine, family):
    # Mistral Large 3 scales its queries by a logarithm, which is -inf at the position that vllm-gaudi gives padding.
    prompts = UNPADDED_PROMPTS if family == "MistralLarge3" else PROMPTS
    in_both_modes(own_engine, lambda served: answers(served, prompts), **FAMILIES[family])


@pytest.mark.parametrize("family", WITH_IMAGES)
def test_prompts_with_an_image(own_engine, family):
    def generate(llm):
        from PIL import Image
        from vllm import SamplingParams

        sampling = SamplingParams(temperature=0, max_tokens=6, detokenize=False, ignore_eos=True, logprobs=8)
        images = [Image.new("RGB", (112, 112), colour) for colour in ("red", "green", "blue")]
        prompts = [{"prompt_token_ids": IMAGE_PROMPT, "multi_modal_data": {"image": image}} for image in images]
        return [logprobs_in(llm.generate(prompt, sampling)) for prompt in prompts]

    red, green, blue = in_both_modes(own_engine, lambda served: served.call(generate), **FAMILIES[family])

    assert red != green != blue


@pytest.mark.parametrize("ngram", [False, True], ids=["plain", "speculating"])
def test_random_traffic(own_engine, ngram):
    requests = make_requests(60, seed=0, speculating=ngram)
    model = TinyModel(layers=4, config=check.MODEL.config)
    options = check.OPTIONS | (check.NGRAM if ngram else {})
    in_both_modes(own_engine, lambda served: served.call(play, requests).answers, model=model, options=options)


def test_62_layers_check_few_guards(own_engine):
    def count_checks(llm):
        """Of a prompt and a decode step, each with an audit. One rank runs in this process."""
        from torch._C._dynamo.eval_frame import set_guard_complete_hook

        from tools.runner import inside

        for _ in range(5):
            inside.generate(llm, PROMPTS[:1], 2)
        totals = []
        for tokens in (1, 2):
            checks = []
            set_guard_complete_hook(lambda passed, checks=checks: checks.append(passed) or passed)
            inside.generate(llm, PROMPTS[1:], tokens)
            totals.append(len(checks))
        return totals[0], totals[1] - totals[0]

    prompt, decode = own_engine(mode="auto", lazy=False, tp=1, model=TinyModel(layers=62)).call(count_checks)
    print(f"A prompt checks {prompt} sets of guards, and a decode step {decode}.")
    assert 3 <= prompt <= 10
    assert 3 <= decode <= 10


def test_stacked_experts_and_the_factor_of_the_qk_norm(own_engine):
    env = {"HPU_TP_EXPERTS": "stacked", "HPU_TP_QK_NORM_TOKENS": "8"}
    in_both_modes(own_engine, answers, tp=2, fp32=False, model=TinyModel(fp8="block"), env=env)


def test_data_parallelism(own_engine):
    in_both_modes(own_engine, answers, dp=2, options={"enable_expert_parallel": True})


def test_a_kv_connector(own_engine):
    connector = {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"cpu_bytes_to_use": 1 << 26},
    }
    options = {"kv_transfer_config": connector, "enable_prefix_caching": True}
    in_both_modes(own_engine, answers, model=LLAMA, options=options)


def test_lora(own_engine, tmp_path):
    def generate(llm, path):
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        sampling = SamplingParams(temperature=0, max_tokens=8, detokenize=False, ignore_eos=True, logprobs=4)
        requests = [LoRARequest("one", 1, path), None] * 2
        outputs = [llm.generate({"prompt_token_ids": PROMPTS[0]}, sampling, lora_request=each) for each in requests]
        return list(map(logprobs_in, outputs))

    weights = {}
    for index in range(LLAMA.layers):
        name = f"base_model.model.model.layers.{index}.self_attn.o_proj"
        weights |= {f"{name}.lora_A.weight": torch.randn(8, 1024) / 8, f"{name}.lora_B.weight": torch.randn(256, 8) / 8}
    save_file(weights, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}))
    options = {"enable_lora": True, "max_lora_rank": 8}
    adapted, plain, *again = in_both_modes(
        own_engine, lambda served: served.call(generate, str(tmp_path)), model=LLAMA, options=options
    )

    assert adapted != plain
    assert again == [adapted, plain]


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

    served = own_engine(mode="auto", lazy=False, tp=1, model=LLAMA)
    before = generate_with_replay(served)
    served.checkpoint = rig.checkpoint(TinyModel("Llama", seed=1))
    served.on_workers(reload, served.checkpoint.path)
    after = generate_with_replay(served)

    assert after.error < 1e-4
    assert after.tokens != before.tokens
