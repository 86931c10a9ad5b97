"""Plays traffic on an engine, and judges every answer."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

from tools.runner.checkpoints import END_OF_SEQUENCE, TinyModel
from tools.runner.engines import ForkedEngine
from tools.traffic.judge import fault_in
from tools.traffic.player import Played, play, seeded_noise
from tools.traffic.reference import possible_logits
from tools.traffic.requests import CONTEXT, END_THINKING, THINK, Request

MODEL = TinyModel(config=(("eos_token_id", END_OF_SEQUENCE),))
OPTIONS = {
    "max_model_len": CONTEXT,
    "max_num_seqs": 6,
    "max_num_batched_tokens": 256,
    "num_gpu_blocks_override": 10,
    "enable_prefix_caching": True,
    "skip_tokenizer_init": False,
    "reasoning_config": {"reasoning_start_str": THINK, "reasoning_end_str": END_THINKING},
}
"""For an engine whose cache is often full, and whose prompts are often cut."""
NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}}


class Verdict(NamedTuple):
    faults: list[str]
    events: collections.Counter[str]


def check(engine: ForkedEngine, requests: Sequence[Request]) -> Verdict:
    played: Played = engine.call(play, requests)
    mode = engine.call(lambda llm: llm.llm_engine.model_config.logprobs_mode)
    lengths = {seed: request.settings["max_tokens"] for request in requests for seed in _seeds(request.settings)}
    noise = engine.on_workers(seeded_noise, lengths)[0]
    faults = []
    for answer in played.answers:
        request = requests[answer.request]
        settings = {name: value for name, value in request.settings.items() if name not in played.unknown_settings}
        own_noise = noise[_seeds(settings)[answer.choice]] if "seed" in settings else None
        found: list[str] = []
        for logits in possible_logits(engine.checkpoint.reference, request.prompt + answer.tokens):
            fault = fault_in(answer, request, settings, logits, own_noise, mode)
            if fault is None:
                played.events["ties between experts"] += len(found) > 0
                break
            found.append(fault)
        else:
            faults.append(f"request {answer.request} ({settings}) got {answer.tokens}: {found[0][:300]}")
    answered = collections.Counter(answer.request for answer in played.answers)
    for number, request in enumerate(requests):
        if request.aborts_after is None and answered[number] != request.settings.get("n", 1):
            faults.append(f"request {number} got {answered[number]} answers")
    return Verdict(faults, played.events)


def _seeds(settings: dict[str, Any]) -> range:
    """vLLM gives each of a request's `n` answers the next seed."""
    return range(settings["seed"], settings["seed"] + settings.get("n", 1)) if "seed" in settings else range(0)
