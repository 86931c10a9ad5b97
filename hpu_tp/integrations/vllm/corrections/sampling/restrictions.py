"""Which tokens a row may take: `allowed_token_ids`, `bad_words`, `min_tokens` and `thinking_token_budget`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hpu_tp.integrations.vllm.corrections.sampling.requests import Row


class Restriction(NamedTuple):
    allowed: Sequence[int] = ()
    """Empty for all tokens."""
    banned: Sequence[int] = ()

    def packed(self, words: int) -> np.ndarray:
        """In that many integers of 32 tokens, as a grammar's mask is."""
        mask = np.full(32 * words, not self.allowed)
        for tokens, value in ((self.allowed, True), (self.banned, False)):
            ids = np.array(tokens, np.int64)
            mask[ids[(ids >= 0) & (ids < len(mask))]] = value  # vLLM does not check a request's stop tokens.
        return np.packbits(mask, bitorder="little").view(np.int32)


def restriction_of(row: Row, reasoning_config: Any) -> Restriction:
    request = row.request
    if not request.is_restricted or row.position < 0:
        return Restriction()
    if forced := _end_of_thinking(row, reasoning_config):
        return Restriction(allowed=forced)
    banned = [word[-1] for word in request.bad_words if _ends_with(row.output, word[:-1])]
    if row.position < request.params.min_tokens:
        banned += request.params.all_stop_token_ids
    return Restriction(request.params.allowed_token_ids or (), banned)


def _end_of_thinking(row: Row, reasoning_config: Any) -> list[int]:
    """The next token of the text that ends the model's reasoning, once that has used up its budget."""
    budget = row.request.thinking_budget
    tokens = row.tokens
    if budget is None or budget < 0 or tokens is None:
        return []
    ending = reasoning_config.reasoning_end_token_ids
    natural_ending = getattr(reasoning_config, "natural_reasoning_end_token_ids", None) or ending
    start = _after_last(tokens, reasoning_config.reasoning_start_token_ids)
    thought = tokens[start:]
    if not start or len(thought) < budget or _after_last(thought, ending) or _after_last(thought, natural_ending):
        return []
    written = max(count for count in range(len(ending)) if _ends_with(thought[budget:], ending[:count]))
    return [ending[written]]


def _ends_with(tokens: np.ndarray, ending: list[int]) -> bool:
    return not ending or tokens[-len(ending) :].tolist() == ending


def _after_last(tokens: np.ndarray, marker: list[int]) -> int:
    """Where the last occurrence of `marker` ends, or 0 if there is none."""
    ends = np.flatnonzero(tokens == marker[-1])[::-1] + 1
    return next((int(end) for end in ends if _ends_with(tokens[:end], marker)), 0)
