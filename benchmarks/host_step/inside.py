"""The traffic, which runs in the engine's process."""

from typing import Any

from benchmarks.host_step import worker
from tools.runner.inside import on_workers

VOCABULARY = 256
SAMPLING = {"temperature": 1.0, "top_p": 0.95, "top_k": 40}
NEW_PROMPT_TOKENS = 32
DECODE_STEPS = 64
PROMPTS = 8
UNCAPTURED_PROMPTS = 3  # The emulator takes seconds for each.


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
    on_workers(llm, worker.start_profile)
    for _ in range(DECODE_STEPS):
        engine.step()
    step = on_workers(llm, worker.stop_profile)[0]
    on_workers(llm, worker.skip_model, True)
    engine.abort_request(names)
    _finish(llm)
    on_workers(llm, worker.skip_model, False)
    return step


def cached_prompt(llm: Any, context: int) -> worker.Step:
    """`decode` has left the context in the prefix cache."""
    is_lazy = on_workers(llm, worker.is_lazy)[0]
    on_workers(llm, worker.start_profile)
    for request in range(UNCAPTURED_PROMPTS if is_lazy else PROMPTS):
        _add(llm, f"prompt-{request}", 100 + request, context, tokens=1)
        _finish(llm)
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
