"""What the sampler costs, and what random traffic does not show. test_traffic.py judges its answers."""

import contextlib
import math
from unittest import mock

import pytest
import torch

from hpu_tp.integrations.vllm.corrections.sampling.logits import CANDIDATES, truncated
from tools.runner.checkpoints import PROMPTS, TinyModel
from tools.traffic.check import MODEL, OPTIONS

AGENT = {"temperature": 1.0, "top_p": 0.95, "top_k": 40}
EVERYTHING = {
    **AGENT,
    "seed": 3,
    "min_p": 0.05,
    "logit_bias": {7: 1.0},
    "frequency_penalty": 0.5,
    "repetition_penalty": 1.2,
    "bad_words": ["ab"],
    "min_tokens": 3,
    "logprobs": 2,
}


@pytest.fixture
def served(engine):
    return lambda **fields: engine(tp=1, model=MODEL, options=OPTIONS, **fields)


def generate(llm, settings, tokens, prompts=PROMPTS):
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    settings = {**settings, "max_tokens": tokens, "ignore_eos": True}
    if regex := settings.pop("regex", None):
        settings["structured_outputs"] = StructuredOutputsParams(regex=regex)
    outputs = llm.generate([{"prompt_token_ids": each} for each in prompts], SamplingParams(**settings), use_tqdm=False)
    return [list(output.outputs[0].token_ids) for output in outputs]


def truncated_by_vllm(llm, logits, *limits):
    """As it is, and with a stable sort. Which of equal tokens `top_p` keeps is otherwise up to the device's sort."""
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    unstable = apply_top_k_top_p_pytorch(logits.clone(), *limits)
    with mock.patch.object(torch.Tensor, "sort", lambda x, **options: torch.sort(x, stable=True, **options)):
        return unstable, apply_top_k_top_p_pytorch(logits, *limits)


@pytest.mark.parametrize("sorts", [False, True])
def test_top_k_and_top_p_keep_the_tokens_that_vllm_keeps_even_with_ties(served, sorts):
    torch.manual_seed(0)
    rows, vocabulary = 300, 2000
    steps = torch.tensor([0.03, 0.25, 4.0]).repeat(rows // 3)[:, None]  # With the last, ties outnumber the candidates.
    logits = (2 * torch.randn(rows, vocabulary) / steps).round().clamp(max=3 / steps).round() * steps
    logits[:20, 30:] = -math.inf
    top_k, top_p = torch.randint(1, vocabulary if sorts else CANDIDATES + 1, (rows,)), torch.rand(rows)
    top_p[::5], top_k[::10] = 1, vocabulary

    found = truncated(logits, top_k[:, None] - 1, top_p[:, None], sorts=sorts)

    unstable, stable = served().call(truncated_by_vllm, logits, top_k, top_p)
    assert torch.equal(found, stable)
    assert torch.equal(found.sort().values, unstable.sort().values)


@pytest.mark.parametrize("settings", [AGENT, {"temperature": 0.7}, {"top_p": 0.5}])
def test_a_seeded_request_keeps_the_tokens_that_stock_gives_it_alone(served, settings):
    ours, stock = (served(mode=mode).call(generate, settings | {"seed": 5}, 12, PROMPTS[:1]) for mode in ("safe", None))
    assert ours == stock


def cost_of_a_steady_step(llm, settings):
    from hpu_tp.emulator import COUNTS

    def sort(tensor, **options):
        sorts.append(tensor.shape)
        return torch.sort(tensor, **options)

    names, totals, sorts = ("uploads", "blocking_uploads", "blocking_reads"), [], []
    with mock.patch.object(torch.Tensor, "sort", sort):
        for tokens in (3, 3, 5):
            generate(llm, settings, tokens, PROMPTS[:1])
            totals.append(torch.tensor([*(COUNTS[name] for name in names), len(sorts)]))
    return dict(zip((*names, "sorts"), ((totals[2] - 2 * totals[1] + totals[0]) / 2).tolist(), strict=True))


@pytest.mark.parametrize(
    ("mode", "lazy", "settings", "uploads", "sorts"),
    [
        ("off", True, AGENT, 7, 1),
        ("safe", True, {"temperature": 0}, 7, 0),
        ("safe", True, AGENT, 7, 0),
        ("safe", True, AGENT | {"seed": 1, "allowed_token_ids": [1, 2], "logit_bias": {1: 1.0}}, 7, 0),
        ("safe", True, AGENT | {"repetition_penalty": 1.5}, 8, 0),  # The tokens so far.
        ("safe", True, AGENT | {"regex": "[a-z]{40}"}, 8, 0),  # The grammar's mask.
        ("safe", True, {"top_p": 0.5}, 7, 1),
        ("safe", False, {"temperature": 0}, 7, 0),
    ],
)
def test_a_steady_step_neither_blocks_nor_sorts(served, mode, lazy, settings, uploads, sorts):
    cost = served(mode=mode, lazy=lazy).call(cost_of_a_steady_step, settings)
    assert cost == {"uploads": uploads, "blocking_uploads": 0, "blocking_reads": 0, "sorts": sorts}


def order_of_a_penalised_step(llm):
    order = []

    def noting(owner, name, event):
        method = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *args, **kwargs: order.append(event) or method(*args, **kwargs))

    runner = llm.collective_rpc(lambda worker: [worker.model_runner])[0][0]
    with contextlib.ExitStack() as patches:
        patches.enter_context(noting(runner, "execute_model", "|"))
        patches.enter_context(noting(runner, "_execute_model_generic", "model"))
        patches.enter_context(noting(torch.hpu.Event, "synchronize", "wait"))
        generate(llm, {"frequency_penalty": 1.0}, 8)
    return " ".join(order).split("|")[5].split()[:2]


def test_a_penalised_batch_launches_its_step_before_it_waits(served):
    assert served().call(order_of_a_penalised_step) == ["model", "wait"]


def compilations_in_a_longer_request(llm):
    from torch._dynamo.utils import counters

    from hpu_tp.emulator import COUNTS

    def total():
        return counters["frames"]["total"] + COUNTS["new_recipes"]

    for _ in range(2):
        generate(llm, EVERYTHING, 5)
    before = total()
    generate(llm, EVERYTHING | {"seed": 4, "frequency_penalty": 0.25}, 30)
    return total() - before


@pytest.mark.parametrize("lazy", [True, False])
def test_no_setting_compiles_a_graph_as_the_answer_grows(served, lazy):
    assert served(lazy=lazy).call(compilations_in_a_longer_request) == 0


def with_a_processor_that_counts_up():
    from vllm.v1.sample import logits_processor

    class CountUp(logits_processor.AdapterLogitsProcessor):
        def is_argmax_invariant(self):
            return False

        def new_req_logits_processor(self, params):
            return lambda prompt, output, logits: logits.index_fill(0, next_token(prompt + output, logits), 1e4)

    def next_token(tokens, logits):
        return torch.tensor([tokens[-1] + 1]).to(logits.device)

    CountUp.__name__ = "MinPLogitsProcessor"  # A user's class may have the name of one of vLLM's.
    logits_processor.BUILTIN_LOGITS_PROCESSORS.append(CountUp)


def test_a_users_logits_processor_sees_each_requests_own_tokens(own_engine):
    served = own_engine(with_a_processor_that_counts_up, tp=1, model=TinyModel(layers=1))
    expected = [list(range(prompt[-1] + 1, prompt[-1] + 6)) for prompt in PROMPTS]
    served.on_workers(lambda worker: worker.execute_dummy_batch())  # As warm-up and idle replicas do.
    assert served.call(generate, {"temperature": 0}, 5) == expected


def test_the_least_top_p_keeps_the_best_token(served):
    assert served().call(generate, {"top_p": 1e-50}, 4) == served().call(generate, {"temperature": 0}, 4)


def test_with_a_full_warm_up_the_sampler_compiles_nothing_later(own_engine):
    def compiles(worker):
        return worker.model_runner.hpu_tp_sampler._compiled(truncated) is not truncated

    served = own_engine(lazy=False, tp=1, model=TinyModel(layers=1), env={"VLLM_FULL_WARMUP": "true"})
    assert served.on_workers(compiles) == [False]


def grammar_beside_a_plain_request(llm):
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    digits = SamplingParams(temperature=0, structured_outputs=StructuredOutputsParams(regex="[0-9]{3}"))
    outputs = llm.generate(["a", "b"], [digits, SamplingParams(temperature=0)], use_tqdm=False)
    return outputs[0].outputs[0].text, outputs[0].outputs[0].finish_reason


def test_the_emulator_has_the_pinned_memory_and_the_last_token_that_stock_needs_for_a_grammar(served):
    text, reason = served(mode=None).call(grammar_beside_a_plain_request)
    assert (len(text), text.isdigit(), reason) == (3, True, "stop")
