"""Plays requests on an engine. It runs in the engine's process."""

import collections
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from tools.runner.checkpoints import VOCABULARY
from tools.traffic.requests import Request

Logprobs = dict[int, tuple[float, int]]
"""The value and the rank of each token that was reported for a position."""


class Answer(NamedTuple):
    request: int
    choice: int
    """Among the request's `n`."""
    tokens: list[int]
    finish_reason: str | None
    """None if the player aborted it."""
    logprobs: list[Logprobs]
    prompt_logprobs: list[Logprobs]


class Played(NamedTuple):
    answers: list[Answer]
    unknown_settings: set[str]
    """Those that this vLLM lacks, and which were left out."""
    events: collections.Counter[str]
    """How often the scheduler did what the traffic is meant to provoke."""


def play(llm: Any, requests: Sequence[Request]) -> Played:
    from vllm import SamplingParams

    engine = llm.llm_engine
    scheduler = engine.engine_core.engine_core.scheduler
    known = inspect.signature(SamplingParams).parameters
    unknown = {name for request in requests for name in request.settings if name not in known}
    waiting = collections.deque(enumerate(requests))
    aborts: dict[int, list[str]] = collections.defaultdict(list)
    outputs: dict[tuple[int, int], Any] = {}
    events: collections.Counter[str] = collections.Counter()
    step = last_join = last_output = 0
    # Up to 0.26, vLLM's own scheduler dies if a reset meets a step in flight.
    can_reset = "drop_stale_output" in inspect.signature(scheduler._preempt_request).parameters
    llm.reset_prefix_cache()
    with mock.patch.object(scheduler, "schedule", _noting(scheduler, events)):
        while waiting or engine.has_unfinished_requests() or scheduler.has_requests():
            while waiting and step >= last_join + waiting[0][1].joins_after and len(scheduler.waiting) < 4:
                number, request = waiting.popleft()
                if request.resets_cache and can_reset:
                    llm.reset_prefix_cache(reset_running_requests=True)
                engine.add_request(str(number), {"prompt_token_ids": request.prompt}, _params(request, unknown))
                _wait_for_grammars(scheduler)
                last_join = step
                if request.aborts_after is not None:
                    aborts[step + request.aborts_after].append(str(number))
            engine.abort_request(aborts.pop(step, []))
            for output in engine.step():
                last_output = step
                outputs |= {(int(output.request_id), choice.index): (output, choice) for choice in output.outputs}
            step += 1
            if step > last_output + 1000:
                stuck = {name: request.status.name for name, request in scheduler.requests.items()}
                raise TimeoutError(f"no request has moved for 1000 steps: {stuck}")
    answers = [
        Answer(*key, list(choice.token_ids), choice.finish_reason, _plain(choice.logprobs), _plain(out.prompt_logprobs))
        for key, (out, choice) in sorted(outputs.items())
    ]
    return Played(answers, unknown, events)


def _params(request: Request, unknown: set[str]) -> Any:
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    settings = {name: value for name, value in request.settings.items() if name not in unknown}
    if request.grammar:
        settings["structured_outputs"] = StructuredOutputsParams(regex="".join(f"[{at}]" for at in request.grammar))
    return SamplingParams(**settings)


def _wait_for_grammars(scheduler: Any) -> None:
    """A thread compiles them, and without this wait the steps would differ from run to run."""
    for request in scheduler.requests.values():
        grammar: Any = getattr(request.structured_output_request, "_grammar", None)
        if hasattr(grammar, "result"):
            grammar.result(timeout=60)


def _noting(scheduler: Any, events: collections.Counter[str]) -> Any:
    schedule = scheduler.schedule

    def schedule_and_note(*args: Any, **kwargs: Any) -> Any:
        step = schedule(*args, **kwargs)
        running = [scheduler.requests[name] for name in step.num_scheduled_tokens]
        events["resumed"] += len(step.scheduled_cached_reqs.resumed_req_ids)
        events["prefix hits"] += sum(request.num_computed_tokens > 0 for request in step.scheduled_new_reqs)
        events["chunks"] += sum(request.num_computed_tokens < request.num_tokens for request in running)
        events["drafts"] += sum(map(len, step.scheduled_spec_decode_tokens.values()))
        return step

    return schedule_and_note


def _plain(positions: Any) -> list[Logprobs]:
    return [
        {token: (it.logprob, it.rank) for token, it in each.items()} for each in positions or () if each is not None
    ]


def seeded_noise(worker: Any, lengths: dict[int, int]) -> dict[int, Tensor]:
    """For each seed, what vLLM's sampler draws on this device for a request that runs alone: a row for each token."""
    noise = {}
    for seed, length in lengths.items():
        generator = torch.Generator(device="hpu").manual_seed(seed)
        rows = [torch.empty(VOCABULARY, device="hpu").exponential_(generator=generator) for _ in range(length)]
        noise[seed] = torch.stack(rows).cpu()
    return noise
