"""Corrects how vllm-gaudi takes back a request that was preempted, or that sat out a step.

The runner counts the output so far as prompt only if it starts from nothing. After a hit in the prefix cache it samples
once for each recomputed token, and these old tokens are given out as new ones. And a request that is resumed in the
very next step, as by `reset_prefix_cache(reset_running_requests=True)`, keeps its slot with the blocks it has lost.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from hpu_tp.integrations.vllm.hook_points import DeclinedError, find
from hpu_tp.integrations.vllm.parts import Part


class ResumedRequests(Part):
    name = "resumed_requests"
    subject = "preempted requests"
    corrects_stock = True
    _corrected = False

    def after_wrapping(self) -> None:
        if (stock := getattr(self.runner, "_update_states", None)) is None:  # The fork's older runner has no slots.
            return
        if "resumed_req_ids" not in find("vllm.v1.core.sched.output", "CachedRequestData.__annotations__"):
            raise DeclinedError("this vLLM does not list those that it resumes")
        self.runner._update_states = functools.partial(_update_states, self.runner, stock)
        self._corrected = True

    def describe(self) -> str:
        return "It corrects the runner, which can resume a preempted request with wrong tokens." * self._corrected


def _update_states(runner: Any, stock: Callable[[Any], bool], scheduler_output: Any) -> bool:
    batch, scheduled = runner.input_batch, scheduler_output.scheduled_cached_reqs
    if stale := [batch.remove_request(name) for name in scheduled.resumed_req_ids if name in batch.req_id_to_index]:
        batch.condense(sorted(stale, reverse=True))
    returning = [runner.requests[name] for name in scheduled.req_ids if name not in batch.req_id_to_index]
    batch_changed = stock(scheduler_output)
    for request in returning:
        if not request.output_token_ids:
            continue
        batch.num_prompt_logprobs.pop(request.req_id, None)  # They went out with the first token.
        if request.num_tokens > request.num_computed_tokens + 1:
            batch.num_prompt_tokens[batch.req_id_to_index[request.req_id]] = request.num_tokens
        elif runner.use_async_scheduling:
            _add_to_last_samples(batch, request)
    return batch_changed


def _add_to_last_samples(batch: Any, request: Any) -> None:
    """With async scheduling, a decode step reads its inputs only from these. Any other request gets a stale one."""
    samples = batch.prev_sampled_token_ids
    batch.prev_req_id_to_index[request.req_id] = len(samples)
    token = torch.tensor(request.output_token_ids[-1:], dtype=samples.dtype)
    batch.prev_sampled_token_ids = torch.cat([samples, token.to(samples.device, non_blocking=True)])
