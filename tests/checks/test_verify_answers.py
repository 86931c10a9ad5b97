import numpy as np
import pytest
import torch

from hpu_tp.checks.verify.answers import Answer, agreement, broken_option

RIGHT = {1: -1.0, 2: -1.1, 3: -3.0}


def answer(*steps):
    """Each step is a token and the log-probabilities."""
    return Answer.of([token for token, _ in steps], [logprobs for _, logprobs in steps], 3)


@pytest.mark.parametrize(
    ("name", "third_step", "ok", "told"),
    [
        ("greedy", (1, RIGHT), True, "in the 4 of 4 steps"),
        ("greedy", (2, {1: -1.06, 2: -1.04, 3: -3.0}), True, "1.3e-02 on average (limit 0.1), in the 3 of 4 steps"),
        ("greedy", (2, RIGHT), False, "step 3 gives token 2 in place of 1, which was no near tie"),
        ("greedy", (2, {1: -1.3, 2: -0.8, 3: -3.0}), False, "no near tie"),
        ("greedy", (9, RIGHT), False, "no near tie"),
        ("greedy", (1, {1: -1.0, 2: -1.1, 3: np.nan}), False, "nan on average"),
        ("seeded", (3, RIGHT), False, "from the same log-probabilities"),
        ("seeded", (3, {1: -1.01, 2: -1.1, 3: -3.0}), True, "in the 3 of 4 steps"),
    ],
)
def test_another_token_needs_a_near_tie(name, third_step, ok, told):
    actual = answer((1, RIGHT), (1, RIGHT), third_step, (1, RIGHT))
    verdict, figures = agreement({name: answer(*[(1, RIGHT)] * 4)}, {name: actual}, 0.1)
    assert (verdict, told in figures) == (ok, True), figures


def test_near_ties_that_leave_no_decode_step_to_compare_fail():
    tie = {1: -1.0, 2: -1.0, 3: -3.0}
    ok, figures = agreement({"greedy": answer(*[(1, tie)] * 4)}, {"greedy": answer(*[(2, tie)] * 4)}, 0.1)
    assert (ok, "too few to tell" in figures) == (False, True)


def test_the_largest_gap_that_fp8_has_flipped_on_a_gaudi_is_a_near_tie():
    ours = answer((1, RIGHT), (1, RIGHT), (1, {1: -1.0, 2: -1.58, 3: -3.0}))
    theirs = answer((1, RIGHT), (1, RIGHT), (2, {1: -1.5, 2: -1.1, 3: -3.0}))
    assert agreement({"greedy": ours}, {"greedy": theirs}, 0.3)[0]


def sampled(seed, temperature=0, top_k=256, top_p=1.0, min_p=0.0, logit_bias=None, frequency_penalty=0):
    """Twelve steps of a plain sampler, on random logits in which a few tokens keep coming up."""
    generator = torch.Generator().manual_seed(seed)
    usual = torch.randn(256, generator=generator)
    tokens, steps = [], []
    for _ in range(12):
        logits = usual + torch.randn(256, generator=generator)
        scores = logits - frequency_penalty * torch.bincount(torch.tensor(tokens, dtype=int), minlength=256)
        for token, bias in (logit_bias or {}).items():
            scores[token] += bias
        chances, order = (scores / (temperature or 1e-6)).softmax(0).topk(top_k)
        chances /= chances.sum()
        chances *= (chances.cumsum(0) - chances < top_p) & (chances >= min_p * chances[0])
        tokens.append(order[torch.multinomial(chances, 1, generator=generator)].item())
        shown = [*logits.topk(20).indices.tolist(), tokens[-1]]
        steps.append(dict(zip(shown, logits.log_softmax(0)[shown].tolist(), strict=True)))
    return tokens, steps, ""


@pytest.mark.parametrize(
    ("options", "ignored"),
    [
        ({"temperature": 2.0, "top_k": 10}, "top_k"),
        ({"temperature": 2.0, "top_k": 10}, "temperature"),
        ({"temperature": 1.0, "top_k": 10, "top_p": 0.5}, "top_p"),
        ({"temperature": 1.0, "min_p": 0.8}, "min_p"),
        ({"frequency_penalty": -2.0}, "frequency_penalty"),
    ],
)
def test_a_plain_sampler_passes_and_one_that_ignores_an_option_fails(options, ignored):
    others = {name: value for name, value in options.items() if name != ignored}
    assert [broken_option(options, *sampled(seed, **options)) for seed in range(20)] == [None] * 20
    assert broken_option(options, *sampled(0, **others))


def test_a_bias_must_reach_a_token_that_is_not_among_the_likeliest():
    options = {"logit_bias": {7: 100.0}}
    assert broken_option(options, *sampled(0, **options)) is None
    assert broken_option(options, *sampled(0))
