"""Corrects how vllm-gaudi takes back a request that was preempted, or that sat out a step.

The runner counts the output so far as prompt only if it starts from nothing. After a hit in the prefix cache it samples
once for each recomputed token, and these old tokens are given out as new ones. And a request that is resumed in the
very next step, as by `reset_prefix_cache(reset_running_requests=True)`, keeps its slot with the blocks it has lost.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from hpu_tp.integrations.vllm.hook_points import DeclinedError, find, wrap_method
from hpu_tp.integrations.vllm.parts import Part


class ResumedRequests(Part):
    name = "resumed_requests"
    corrects_stock = True

    def after_wrapping(self) -> None:
        if "resumed_req_ids" not in find("vllm.v1.core.sched.output", "CachedRequestData.__annotations__"):
            raise DeclinedError("this vLLM does not list those that it resumes")
        wrap_method(self.runner, "_update_states", functools.partial(_update_states, self.runner))

    def describe(self) -> str:
        return "A request that was preempted, or sat out a step, goes on with the right tokens."


def _update_states(runner: Any, stock: Callable[[Any], bool], scheduler_output: Any) -> bool:
    batch = runner.input_batch
    scheduled = scheduler_output.scheduled_cached_reqs
    freed = [batch.remove_request(name) for name in scheduled.resumed_req_ids if name in batch.req_id_to_index]
    if freed:
        batch.condense(sorted(freed, reverse=True))
    returning = []
    for name, output_length in zip(scheduled.req_ids, scheduled.num_output_tokens, strict=True):
        request = runner.requests[name]
        del request.output_token_ids[output_length:]  # The scheduler has dropped any later ones.
        if name not in batch.req_id_to_index:
            returning.append(request)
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
