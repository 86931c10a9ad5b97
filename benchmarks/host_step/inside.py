"""The traffic, which runs in the engine's process."""

import itertools
from collections.abc import Callable
from typing import Any

from benchmarks.host_step import worker
from tools.runner.inside import on_workers

VOCABULARY = 256
SAMPLING = {"temperature": 1.0, "top_p": 0.95, "top_k": 40}
NEW_PROMPT_TOKENS = 32
# The steps for warming up, and then those that are profiled.
DECODE_STEPS = 8, 32
COMPILED_PROMPTS = 5, 4
UNCAPTURED_PROMPTS = 1, 1  # The emulator takes seconds for each.


def prepare() -> None:
    """Before the engine starts, so that its workers inherit it."""
    worker.idle_the_device()


def decode(llm: Any, batch: int, context: int) -> worker.Step:
    engine = llm.llm_engine
    on_workers(llm, worker.skip_model, True)  # So that only the full batch is compiled or captured.
    names = [_add(llm, f"decode-{batch}-{request}", request, context, tokens=200) for request in range(batch)]
    while len(engine.step()) < batch:
        pass
    on_workers(llm, worker.skip_model, False)
    step = _profiled(llm, engine.step, *DECODE_STEPS)
    on_workers(llm, worker.skip_model, True)
    engine.abort_request(names)
    _finish(llm)
    on_workers(llm, worker.skip_model, False)
    return step


def cached_prompt(llm: Any, context: int) -> worker.Step:
    """`decode` has left the context in the prefix cache."""
    numbers = itertools.count(100)

    def prompt() -> None:
        number = next(numbers)
        _add(llm, f"prompt-{number}", number, context, tokens=1)
        _finish(llm)

    is_lazy = on_workers(llm, worker.is_lazy)[0]
    return _profiled(llm, prompt, *(UNCAPTURED_PROMPTS if is_lazy else COMPILED_PROMPTS))


def _profiled(llm: Any, step: Callable[[], Any], warm_up: int, steps: int) -> worker.Step:
    on_workers(llm, worker.start_profile, warm_up)
    for _ in range(warm_up + steps):
        step()
    return on_workers(llm, worker.stop_profile)[0]


def _add(llm: Any, name: str, number: int, context: int, tokens: int) -> str:
    from vllm import SamplingParams

    prompt = [position % VOCABULARY for position in range(context)] + [number % VOCABULARY] * NEW_PROMPT_TOKENS
    sampling = SamplingParams(**SAMPLING, max_tokens=tokens, ignore_eos=True, detokenize=False)
    llm.llm_engine.add_request(name, {"prompt_token_ids": prompt}, sampling)
    return name


def _finish(llm: Any) -> None:
    while llm.llm_engine.has_unfinished_requests():
        llm.llm_engine.step()
