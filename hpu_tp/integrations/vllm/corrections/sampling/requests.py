"""What the sampler knows of a request, on the host."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_GREEDY_BELOW = 1e-5  # As in vLLM.
_LEAST_TOP_P = 1e-30  # A smaller one could become 0 on the device, and keep no token.
_KEPT_STATES = 32  # More tokens than one request has in flight, drafts included.


class Request:
    """Made from the runner's record of a request, on which it then lives."""

    def __init__(self, record: Any, vocabulary: int, always_reads_output: bool) -> None:
        self.params = params = record.sampling_params
        self.prompt: list[int] = record.prompt_token_ids
        self.greedy = params.temperature < _GREEDY_BELOW
        self.temperature = 1.0 if self.greedy else params.temperature
        self.top_k = params.top_k if 0 < params.top_k < vocabulary else vocabulary
        self.top_p = max(params.top_p, _LEAST_TOP_P)
        self.is_limited = self.top_k < vocabulary or params.top_p < 1
        self.min_p_gap = -self.temperature * math.log(params.min_p) if params.min_p else math.inf
        self.is_penalised = bool(params.frequency_penalty or params.presence_penalty or params.repetition_penalty != 1)
        self.bad_words: list[list[int]] = params.bad_words_token_ids or []
        self.thinking_budget: int | None = getattr(params, "thinking_token_budget", None)
        self.logprob_tokens: list[int] = getattr(params, "logprob_token_ids", None) or []
        self.wants_logprobs = params.logprobs is not None or bool(self.logprob_tokens)
        has_budget = self.thinking_budget is not None
        self.is_restricted = bool(params.allowed_token_ids or params.min_tokens or self.bad_words or has_budget)
        self.reads_output = always_reads_output or self.is_penalised or bool(self.bad_words) or has_budget
        self.generator: torch.Generator | None = record.generator
        self.unread: tuple[int, Callable[[], int]] | None = None
        """Under async scheduling: the position of its last token, and a function that waits for the value."""
        self._states: dict[int, Tensor] = {}
        self._tokens = np.empty(0, np.int64)
        self._known = 0

    @functools.cached_property
    def distinct_prompt_tokens(self) -> np.ndarray:
        return np.unique(self.prompt)

    def tokens(self, record: Any, position: int, drafts: Sequence[int]) -> np.ndarray:
        """The prompt, the first `position` tokens of the output, and the drafts."""
        start = len(self.prompt)
        end = start + position + len(drafts)
        if len(self._tokens) < end:
            self._tokens = np.resize(self._tokens if len(self._tokens) else self.prompt, 2 * end)
        known = min(self._known, position)
        # The runner's list of the output lags under async scheduling, until the request leaves the batch.
        if self.unread and self.unread[0] == known == position - 1:
            new = [self.unread[1]()]
        else:
            new = record.output_token_ids[known:position]
        self._tokens[start + known : end] = [*new, *drafts]
        self._known = position
        return self._tokens[:end]

    def generator_at(self, position: int) -> torch.Generator:
        """A token that was thrown away, by preemption or as a wrong draft, is drawn again from the same numbers."""
        assert self.generator is not None
        if position in self._states:
            self.generator.set_state(self._states[position])
        else:
            self._states[position] = self.generator.get_state()
            self._states.pop(position - _KEPT_STATES, None)
        return self.generator


class Row(NamedTuple):
    """One row of logits."""

    name: str
    request: Request
    position: int
    """Of the token to draw, in the request's output. It is negative where the runner will throw that token away."""
    tokens: np.ndarray | None = None
    """All before that position, prompt included, if the request's settings depend on them."""
    grammar: np.ndarray | None = None

    @property
    def output(self) -> np.ndarray:
        return np.empty(0, np.int64) if self.tokens is None else self.tokens[len(self.request.prompt) :]
