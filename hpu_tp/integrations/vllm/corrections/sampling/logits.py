"""The sampler's work on the device. Logits are [row, vocabulary], and a row's settings are columns of shape [row, 1].

No function changes its operands, and no shape follows the length of an answer, which would compile at every token.
"""

import math

import torch
from torch import Tensor

CANDIDATES = 128
"""The largest `top_k` that needs no sort. It is fixed, so that one graph serves all smaller ones."""


def masked(logits: Tensor, allowed: Tensor, bits: Tensor) -> Tensor:
    """`allowed` has 32 tokens in each integer, as a grammar's mask does, and `bits` picks out each of them."""
    forbidden = (allowed.unsqueeze(-1) & bits) == 0
    return logits.masked_fill(forbidden.flatten(1)[:, : logits.shape[1]], -math.inf)


def biased(logits: Tensor, tokens: Tensor, biases: Tensor) -> Tensor:
    return logits.float().scatter_add(1, tokens, biases)


def penalised(
    logits: Tensor, prompts: Tensor, outputs: Tensor, repetition: Tensor, frequency: Tensor, presence: Tensor
) -> Tensor:
    """`prompts` and `outputs` hold tokens, and are padded with the size of the vocabulary."""
    logits = logits.float()
    counts = _counts(outputs, logits)
    factors = torch.where(counts + _counts(prompts, logits) > 0, repetition, 1.0)
    logits = logits * torch.where(logits > 0, 1.0 / factors, factors)
    return logits - frequency * counts - presence * counts.clamp(max=1)


def _counts(tokens: Tensor, logits: Tensor) -> Tensor:
    rows, vocabulary = logits.shape
    ones = torch.ones_like(tokens, dtype=logits.dtype)
    return logits.new_zeros((rows, vocabulary + 1)).scatter_add(1, tokens, ones)[:, :vocabulary]


def near_the_best(logits: Tensor, gaps: Tensor) -> Tensor:
    """`min_p`, as the furthest that a logit may lie below its row's best."""
    logits = logits.float()
    return logits.masked_fill(logits < logits.amax(-1, keepdim=True) - gaps, -math.inf)


def most_likely(logits: Tensor) -> Tensor:
    return logits.float().argmax(-1, keepdim=True).int()


def drawn(
    logits: Tensor,
    temperature: Tensor,
    greedy: Tensor,
    limits: tuple[Tensor, Tensor] | None,
    sorts: bool,
    noise: Tensor | None,
    keeps_logits: bool,
) -> tuple[Tensor, Tensor | None]:
    """The tokens, and on request the logits that they were drawn from. `limits` are those of `truncated`."""
    logits = logits.float() / temperature
    if limits is not None:
        logits = truncated(logits, *limits, sorts=sorts)
    if noise is None:
        noise = torch.empty_like(logits).exponential_()
    # The same race as vLLM's sampler runs, so that a seed gives the same tokens.
    scores = torch.where(greedy, logits, logits.softmax(-1) / noise)
    return scores.argmax(-1, keepdim=True).int(), logits if keeps_logits else None


def truncated(logits: Tensor, last_rank: Tensor, top_p: Tensor, *, sorts: bool) -> Tensor:
    """Applies `top_k`, which is `last_rank` + 1, and then `top_p`.

    Without a sort, a row's `top_k` must be at most CANDIDATES, unless it has neither limit. As in vLLM, `top_k`
    keeps all that equal its last token, however many, and `top_p` only as many as it needs. vLLM leaves it to the
    device's sort which those are. Here they are the higher token ids, as with a stable sort.
    """
    best = logits.sort(descending=True).values if sorts else logits.topk(CANDIDATES).values
    width = best.shape[1]
    floor = best.gather(1, last_rank.clamp(max=width - 1)).masked_fill(last_rank >= width, -math.inf)
    logits = logits.masked_fill(logits < floor, -math.inf)

    peak = best[:, :1]
    weights = (logits - peak).exp()
    best_weights = (best - peak).exp()
    wanted = top_p * weights.sum(-1, keepdim=True)
    needless = best_weights.cumsum(-1) - best_weights >= wanted
    edge = best.masked_fill(needless, math.inf).amin(-1, keepdim=True)

    above_edge = best_weights.masked_fill(best <= edge, 0).sum(-1, keepdim=True)
    tied = logits == edge
    ties_so_far = tied.float().cumsum(-1)
    ties_before = ties_so_far[:, -1:] - ties_so_far
    cut = (logits < edge) | (tied & (above_edge + ties_before * weights >= wanted))
    return logits.masked_fill(cut & (top_p < 1), -math.inf)
