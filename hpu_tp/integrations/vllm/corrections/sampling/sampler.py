"""Takes rows of logits through their requests' settings, in vLLM's order, and draws a token from each."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpu_tp.integrations.vllm.corrections.sampling import logits as on_device
from hpu_tp.integrations.vllm.corrections.sampling.logprobs import Logprobs
from hpu_tp.integrations.vllm.corrections.sampling.requests import Row
from hpu_tp.integrations.vllm.corrections.sampling.restrictions import restriction_of
from hpu_tp.integrations.vllm.corrections.sampling.tables import Tables, padded

_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
_BITS = [1 << bit for bit in range(31)] + [-(1 << 31)]


class Sampler:
    def __init__(
        self, vllm_config: Any, device: torch.device, compiled: Callable[[Any], Any], processors: Sequence[Any]
    ) -> None:
        """`compiled` prepares a function as the runner does its sampler. `processors` are the user's own."""
        self.avoids_sorting = False
        self.processors = processors
        self._config = vllm_config
        self._mode: str = vllm_config.model_config.logprobs_mode
        self._tables = Tables(device)
        self._most_rows: int = vllm_config.scheduler_config.max_num_seqs
        # Each is compiled alone, since one graph for all would be compiled again for each mix of settings.
        self._compiled = functools.cache(compiled)

    def __call__(self, logits: Tensor, rows: Sequence[Row]) -> tuple[Tensor, Logprobs | None]:
        """The tokens are a column of int32."""
        raw = self._with_grammars(logits, rows)
        logits = self._with_restrictions(raw, rows)
        logits = self._with_biases(logits, rows)
        logits = self._with_processors(logits, rows, after_temperature=False)
        logits = self._with_penalties(logits, rows)
        logits = self._with_min_p(logits, rows)
        logits = self._with_processors(logits, rows, after_temperature=True)
        tokens, processed = self._draw(logits, rows)
        if not any(row.request.wants_logprobs and row.position >= 0 for row in rows):
            return tokens, None
        scores = (processed if self._mode.startswith("processed") else raw).float()
        if self._mode.endswith("logprobs"):
            scores = scores.log_softmax(-1)
        return tokens, Logprobs(scores, tokens, rows, self._tables)

    def _with_grammars(self, logits: Tensor, rows: Sequence[Row]) -> Tensor:
        if all(row.grammar is None for row in rows):
            return logits
        masks = [() if row.grammar is None else row.grammar for row in rows]
        return self._masked(logits, self._tables.upload(padded(masks, -1, torch.int32, _words(logits))))

    def _with_restrictions(self, logits: Tensor, rows: Sequence[Row]) -> Tensor:
        if not any(row.request.is_restricted for row in rows):
            return logits
        restrictions = [restriction_of(row, getattr(self._config, "reasoning_config", None)) for row in rows]

        def masks() -> Tensor:
            return torch.tensor(np.stack([each.packed(_words(logits)) for each in restrictions]))

        return self._masked(logits, self._tables.kept("restrictions", restrictions, masks))

    def _masked(self, logits: Tensor, allowed: Tensor) -> Tensor:
        bits = self._tables.kept("bits", _BITS, lambda: torch.tensor(_BITS, dtype=torch.int32))
        return self._compiled(on_device.masked)(logits, allowed, bits)

    def _with_biases(self, logits: Tensor, rows: Sequence[Row]) -> Tensor:
        biases = [row.request.params.logit_bias or {} for row in rows]
        if not any(biases):
            return logits
        kept = self._tables.kept
        tokens = kept("biased tokens", biases, lambda: padded([list(each) for each in biases], 0, torch.int64))
        values = kept("biases", biases, lambda: padded([list(each.values()) for each in biases], 0, torch.float32))
        return self._compiled(on_device.biased)(logits, tokens, values)

    def _with_penalties(self, logits: Tensor, rows: Sequence[Row]) -> Tensor:
        requests = [row.request for row in rows]
        padding = logits.shape[1]
        if not any(request.is_penalised for request in requests):
            return logits

        def prompts() -> Tensor:
            tokens = [each.distinct_prompt_tokens if each.params.repetition_penalty != 1 else () for each in requests]
            return padded(tokens, padding, torch.int64)

        outputs = padded([row.output if row.request.is_penalised else () for row in rows], padding, torch.int64)
        return self._compiled(on_device.penalised)(
            logits,
            self._tables.kept("prompts", requests, prompts),
            self._tables.upload(outputs),
            *(self._tables.column(name, [getattr(each.params, name) for each in requests]) for name in _PENALTIES),
        )

    def _with_min_p(self, logits: Tensor, rows: Sequence[Row]) -> Tensor:
        if not any(row.request.params.min_p for row in rows):
            return logits
        gaps = self._tables.column("min_p", [row.request.min_p_gap for row in rows])
        return self._compiled(on_device.near_the_best)(logits, gaps)

    def _with_processors(self, logits: Tensor, rows: Sequence[Row], *, after_temperature: bool) -> Tensor:
        for processor in self.processors:
            if processor.is_argmax_invariant() != after_temperature:
                continue
            # A processor keeps its state by row, and the rows differ in each call. So it meets them all anew.
            added = [(at, row.request.params, row.request.prompt, row.output.tolist()) for at, row in enumerate(rows)]
            self._most_rows = max(self._most_rows, len(rows))
            removed = range(len(rows), self._most_rows)
            processor.update_state(SimpleNamespace(batch_size=len(rows), added=added, removed=removed, moved=[]))
            scale = self._temperature(rows) if after_temperature else 1.0
            logits = processor.apply(logits.float() / scale) * scale
        return logits

    def _temperature(self, rows: Sequence[Row]) -> Tensor:
        return self._tables.column("temperature", [row.request.temperature for row in rows])

    def _draw(self, logits: Tensor, rows: Sequence[Row]) -> tuple[Tensor, Tensor]:
        requests = [row.request for row in rows]
        column = self._tables.column
        greedy = [request.greedy for request in requests]
        if all(greedy):
            return self._compiled(on_device.most_likely)(logits), logits
        limits = None
        sorts = False
        if top_ks := [request.top_k for request in requests if request.is_limited]:
            last_ranks = column("top_k", [request.top_k - 1 for request in requests], torch.int64)
            limits = last_ranks, column("top_p", [request.top_p for request in requests])
            sorts = not self.avoids_sorting or max(top_ks) > on_device.CANDIDATES
        return self._compiled(on_device.drawn)(
            logits,
            self._temperature(rows),
            column("greedy", greedy, torch.bool),
            limits,
            sorts,
            _seeded_noise(logits, rows),
            self._mode.startswith("processed"),
        )


def _words(logits: Tensor) -> int:
    return -(-logits.shape[1] // 32)


def _seeded_noise(logits: Tensor, rows: Sequence[Row]) -> Tensor | None:
    """Made outside the compiled code, which cannot take a generator."""
    seeded = [index for index, row in enumerate(rows) if row.request.generator is not None and row.position >= 0]
    if not seeded:
        return None
    noise = torch.empty(logits.shape, dtype=torch.float32, device=logits.device)
    if len(seeded) < len(rows):
        noise.exponential_()
    for index in seeded:
        noise[index].exponential_(generator=rows[index].request.generator_at(rows[index].position))
    return noise
