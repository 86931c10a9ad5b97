"""Puts the sampler into the runner's step."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpu_tp import bridge
from hpu_tp.integrations.vllm.corrections.sampling.logprobs import Entry, Logprobs, as_arrays
from hpu_tp.integrations.vllm.corrections.sampling.requests import Request, Row
from hpu_tp.integrations.vllm.corrections.sampling.sampler import Sampler
from hpu_tp.integrations.vllm.hook_points import DeclinedError, find, runner_method
from hpu_tp.integrations.vllm.parts import Part

# vLLM's own logits processors, whose work the sampler does itself. Any other is run as it is.
_BUILT_IN = {
    ("vllm.v1.sample.logits_processor.builtin", f"{setting}LogitsProcessor")
    for setting in ("MinP", "LogitBias", "MinTokens", "ThinkingTokenBudget")
}


class OwnSettings(Part):
    name = "sampling"
    corrects_stock = True

    def after_wrapping(self) -> None:
        runner = self.runner
        speculation = self.vllm_config.speculative_config
        runner_method(runner, "_run_sampling")
        sample_tokens = runner_method(runner, "sample_tokens")
        if speculation and speculation.method != "ngram":
            raise DeclinedError(f"speculation by {speculation.method} needs the runner's own sampler")
        step = StepSampling(runner, sample_tokens)
        runner.hpu_tp_sampler = step.sampler
        runner.sample_tokens = step.sample_tokens
        runner._run_sampling = step.run_sampling
        runner._build_logprobs_output = step.logprobs_output

    def describe(self) -> str:
        return "Each request is sampled by its own settings and seed."


class StepSampling:
    """Its public methods stand in for the runner's. In a step, those sample each prompt and then all decodes."""

    def __init__(self, runner: Any, stock_sample_tokens: Callable[[Any], Any]) -> None:
        self._runner = runner
        self._stock_sample_tokens = stock_sample_tokens
        # With that variable, compiling after warm-up is an error, and warm-up tries only a few settings.
        may_compile = os.environ.get("VLLM_FULL_WARMUP", "").strip().lower() not in ("1", "true")
        is_compiled = may_compile and hasattr(runner.sampler, "_orig_mod")
        processors = [
            each
            for each in runner.input_batch.logitsprocs.all
            if (type(each).__module__, type(each).__name__) not in _BUILT_IN
        ]
        compiled = runner._compile if is_compiled else lambda function: function
        self.sampler = Sampler(runner.vllm_config, runner.device, compiled, processors)
        self._logprobs_lists = find("vllm.v1.outputs", "LogprobsLists")
        self._scheduled: dict[str, int] = {}
        self._drafts: dict[str, list[int]] = {}
        self._grammars: dict[str, np.ndarray] = {}
        self._logprobs: list[tuple[Sequence[Row], Logprobs]] = []

    def sample_tokens(self, grammar_output: Any) -> Any:
        if (scheduled := self._runner.scheduler_output) is not None:
            self._scheduled = scheduled.num_scheduled_tokens
            self._drafts = scheduled.scheduled_spec_decode_tokens
        self._grammars = {}
        self._logprobs = []
        start = 0
        for name in grammar_output.structured_output_request_ids if grammar_output else ():
            end = start + 1 + len(self._drafts.get(name, ()))
            self._grammars[name] = grammar_output.grammar_bitmask[start:end]
            start = end
        # Told of a grammar, the runner takes another path, which mixes up rows and samples unfinished prompts.
        return self._stock_sample_tokens(None)

    def run_sampling(
        self,
        batch_changed: bool,
        logits_device: Tensor,
        request_ids: list[str],
        pad_to: int | None = None,
        logits_requests: list[str] | None = None,
    ) -> tuple[Any, Any]:
        """The runner hands the second result to its rejection sampler, if there are drafts."""
        bridge.mark_step()  # The model is on its way before any row waits for the last step's token.
        rows = [row for name in logits_requests or request_ids for row in self._rows_of(name)]
        padding = [Row(rows[0].name, rows[0].request, position=-1)] * (len(logits_device) - len(rows))
        tokens, logprobs = self.sampler(logits_device, rows + padding)
        bridge.mark_step()
        if self._runner.use_async_scheduling and any(row.tokens is not None for row in rows):
            _read_later(tokens, rows)
        accepted = None
        if len(rows) > len(logits_requests or request_ids):
            rows, accepted = _accept_drafts(rows, tokens.flatten().tolist(), self._drafts)
        if logprobs:
            self._logprobs.append((rows, logprobs))
        return SimpleNamespace(sampled_token_ids=tokens, logprobs_tensors=None), accepted

    def logprobs_output(self, *_args: Any, **_kwargs: Any) -> Any:
        if not self._logprobs:
            return None
        slots = self._runner.input_batch.req_id_to_index
        entries: list[list[Entry]] = [[] for _ in slots]
        for rows, logprobs in self._logprobs:
            for row, entry in zip(rows, logprobs.read(), strict=False):  # The padding has entries too.
                if row.position >= 0:
                    entries[slots[row.name]].append(entry)
        return self._logprobs_lists(*as_arrays(entries))

    def _rows_of(self, name: str) -> Iterator[Row]:
        """One for its next token, and one after each draft."""
        record = self._runner.requests[name]
        request = getattr(record, "hpu_tp", None)
        if request is None or request.params is not record.sampling_params:  # Warm-up changes a request's settings.
            vocabulary = self._runner.input_batch.vocab_size
            request = record.hpu_tp = Request(record, vocabulary, always_reads_output=bool(self.sampler.processors))
        drafts = self._drafts.get(name, ())
        grammar = self._grammars.get(name)
        length = record.num_computed_tokens + self._scheduled.get(name, 0) - len(drafts)
        if length < record.num_tokens:  # Only a chunk of the prompt, or of what is recomputed after a preemption.
            yield Row(name, request, position=-1)
            return
        position = length - len(request.prompt)
        # The runner's dummy requests start by decoding, with no token before.
        has_history = position == 0 or record.output_token_ids or request.unread
        tokens = request.tokens(record, position, drafts) if request.reads_output and has_history else None
        for taken in range(len(drafts) + 1):
            before = None if tokens is None else tokens[: length + taken]
            yield Row(name, request, position + taken, before, None if grammar is None else grammar[taken])


def _read_later(tokens: Tensor, rows: Sequence[Row]) -> None:
    """The copy starts now, so that the next step waits only for it, and not for its own model."""
    on_host = tokens.to("cpu", non_blocking=True)
    copied = torch.hpu.Event()  # type: ignore[attr-defined]
    copied.record()

    @functools.cache
    def values() -> list[int]:
        copied.synchronize()
        return on_host.flatten().tolist()

    def value(index: int) -> int:
        return values()[index]

    for index, row in enumerate(rows):
        if row.tokens is not None:
            row.request.unread = row.position, functools.partial(value, index)


def _accept_drafts(
    rows: Sequence[Row], tokens: list[int], drafts: dict[str, list[int]]
) -> tuple[list[Row], list[list[int]]]:
    """The rows, with those after a wrong draft marked as thrown away, and each request's new tokens.

    A draft is right if it is the token that was drawn in its place. So drafts never change what a request gets.
    """
    marked = []
    accepted = []
    for name, pairs in itertools.groupby(zip(rows, tokens, strict=False), key=lambda pair: pair[0].name):
        new: list[int] = []
        for taken, (row, token) in enumerate(pairs):
            if new == drafts.get(name, [])[:taken]:
                new.append(token)
                marked.append(row)
            else:
                marked.append(row._replace(position=-1))
        accepted.append(new)
    return marked, accepted
