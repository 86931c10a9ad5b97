"""Corrects n-gram speculation, by giving the runner each draft as a decode step of its own, in one batch.

The runner pads all requests to the most drafts, and writes the padding over their first token's cache. It also counts
blocks without the drafts, and dies on a request that samples or has a grammar. The sampler judges the drafts.
"""

import copy
import dataclasses
import itertools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpu_tp.integrations.vllm.hook_points import DeclinedError, WrongAnswersError, logger, wrap_method
from hpu_tp.integrations.vllm.parts import Part


class NgramDrafts(Part):
    name = "ngram_drafts"
    corrects_stock = True

    def after_wrapping(self) -> None:
        runner = self.runner
        speculation = self.vllm_config.speculative_config
        if not speculation or speculation.method != "ngram":
            raise DeclinedError("the server does not speculate by n-grams")
        if not hasattr(runner, "hpu_tp_sampler"):
            raise WrongAnswersError(
                "n-gram speculation gives wrong tokens on vllm-gaudi, and hpu_tp cannot correct this runner: "
                "serve without --speculative-config"
            )
        wrap_method(runner, "propose_ngram_draft_token_ids", self._propose)
        wrap_method(runner, "_create_decode_input_data", self._decode_inputs)
        wrap_method(runner, "sample_tokens", self._sample_tokens)
        wrap_method(runner.bucketing_manager, "generate_fallback_bucket", _with_room_for_drafts)
        runner.rejection_sampler = _AlreadyJudged()
        self._why_no_drafts = _why_no_drafts(runner)
        if self._why_no_drafts:
            logger.warning("hpu_tp: %s", self.describe())

    def describe(self) -> str:
        if self._why_no_drafts:
            return f"No draft is used, since hpu_tp cannot make them right with {self._why_no_drafts}."
        return "Each draft is checked in its own place, whatever the request's settings."

    def _propose(self, stock: Callable[..., Any], sampled: list[list[int]], *args: Any, **kwargs: Any) -> Any:
        if self._why_no_drafts:
            return [[] for _ in sampled]
        # Where it has no draft, the runner proposes the token -1.
        return [[token for token in drafts if token >= 0] for drafts in stock(sampled, *args, **kwargs)]

    def _decode_inputs(
        self,
        stock: Callable[..., Any],
        num_decodes: int,
        num_scheduled_tokens: list[int],
        context_lens: np.ndarray,
        block_table_cpu_tensor: Tensor,
        scheduler_output: Any = None,
    ) -> Any:
        if not (scheduler_output and scheduler_output.scheduled_spec_decode_tokens):
            return stock(num_decodes, num_scheduled_tokens, context_lens, block_table_cpu_tensor, scheduler_output)
        runner = self.runner
        counts = num_scheduled_tokens[:num_decodes]
        # The runner leaves out the drafts of a request that has just come back into the batch.
        for name, end in zip(runner.input_batch.req_ids, itertools.accumulate(counts), strict=False):
            drafts = scheduler_output.scheduled_spec_decode_tokens.get(name, [])
            runner.input_ids_cpu.numpy()[end - len(drafts) : end] = drafts
        rows = sum(counts)
        blocks = block_table_cpu_tensor[:num_decodes].repeat_interleave(torch.tensor(counts), dim=0)
        inputs = stock(rows, [1] * rows, runner.positions_cpu.numpy()[:rows], blocks)
        inputs.spec_decode_metadata = SimpleNamespace(bonus_logits_indices=slice(None))  # The sampler gets all rows.
        return inputs

    def _sample_tokens(self, stock: Callable[[Any], Any], grammar_output: Any) -> Any:
        runner = self.runner
        speculation = self.runner.speculative_config
        if runner.scheduler_output is None:
            return stock(grammar_output)
        runner.scheduler_output, grammar_output = _without_padding(runner.scheduler_output, grammar_output)
        requests = runner.requests
        scheduled = runner.scheduler_output.num_scheduled_tokens
        if all(requests[name].num_computed_tokens + new < requests[name].num_tokens for name, new in scheduled.items()):
            runner.speculative_config = None  # After unfinished prompts alone, the runner dies on asking for drafts.
        try:
            return stock(grammar_output)
        finally:
            runner.speculative_config = speculation


def _with_room_for_drafts(stock: Callable[..., Any], batch_size: int, *args: Any, **kwargs: Any) -> Any:
    """A bucket that the runner makes up while serving has at most one row for each request."""
    rows, *others = stock(batch_size, *args, **kwargs)
    return rows * math.ceil(batch_size / rows), *others


def _without_padding(scheduler_output: Any, grammar_output: Any) -> tuple[Any, Any]:
    """vLLM gives drafts of -1 to a prompt that has one token left, and counts them as wrong if nothing comes back."""
    drafts = scheduler_output.scheduled_spec_decode_tokens
    padding = {name: len(tokens) for name, tokens in drafts.items() if -1 in tokens}
    if not padding:
        return scheduler_output, grammar_output
    step = copy.copy(scheduler_output)  # The scheduler may share the original.
    step.scheduled_spec_decode_tokens = {name: tokens for name, tokens in drafts.items() if name not in padding}
    step.num_scheduled_tokens = {name: new - padding.get(name, 0) for name, new in step.num_scheduled_tokens.items()}
    step.total_num_scheduled_tokens -= sum(padding.values())
    if grammar_output is not None:
        names = grammar_output.structured_output_request_ids
        is_real = [at == 0 or name not in padding for name in names for at in range(1 + len(drafts.get(name, ())))]
        grammar_output = dataclasses.replace(grammar_output, grammar_bitmask=grammar_output.grammar_bitmask[is_real])
    return step, grammar_output


class _AlreadyJudged:
    """Stands in for the runner's rejection sampler, and passes on the tokens that our sampler has accepted."""

    def __call__(self, metadata: Any, draft_probs: Any, logits: Tensor, accepted: list[list[int]]) -> Any:
        self._accepted = accepted
        return SimpleNamespace(sampled_token_ids=logits.new_empty(0))  # Only draft models read it.

    def parse_output(self, *_args: Any, **_kwargs: Any) -> list[list[int]]:
        return self._accepted


def _why_no_drafts(runner: Any) -> str | None:
    if runner.use_contiguous_pa:  # It gives each block of the cache to one row only.
        return "contiguous paged attention: turn on prefix caching, or set VLLM_CONTIGUOUS_PA=false"
    if runner.lora_config:
        return "LoRA"
    if runner.uses_mrope or runner.num_mamba_like_layers:
        return "this model's positions or recurrent layers"
    if hasattr(runner, "use_async_spec_decode"):  # After 0.33, it judges drafts without calling `_run_sampling`.
        return "this release's runner"
    return None
