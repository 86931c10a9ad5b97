"""Corrects three ways in which other requests harm one with `prompt_logprobs`.

If it is preempted just after its prompt, vllm-gaudi's scheduler drops its first token but keeps the log-probabilities,
which kills the engine. If it sits out a step between two chunks, the runner forgets those of the earlier chunks. And
the runner works them out at the end of the step, when a later prompt may have replayed the same HPU graph.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from hpu_tp.hooks import when_imported
from hpu_tp.integrations.vllm.hook_points import wrap_method
from hpu_tp.integrations.vllm.parts import Part
from hpu_tp.settings import Settings

_SCHEDULER = "vllm_gaudi.v1.core.sched.hpu_async_scheduler"


class PromptLogprobs(Part):
    name = "prompt_logprobs"
    corrects_stock = True

    @classmethod
    def at_plugin_load(cls, settings: Settings) -> None:
        when_imported(_SCHEDULER, _deliver_tokens_in_flight)

    def after_wrapping(self) -> None:
        wrap_method(self.runner, "_update_states", self._update_states)
        wrap_method(self.runner, "_execute_model_generic", self._execute_model)

    def describe(self) -> str:
        return "They survive preemption, pauses and other prompts."

    def _update_states(self, stock: Callable[[Any], bool], scheduler_output: Any) -> bool:
        unfinished = getattr(self.runner.input_batch, "in_progress_prompt_logprobs_cpu", {})
        before = dict(unfinished)
        batch_changed = stock(scheduler_output)
        unfinished.update(before)
        for name in scheduler_output.finished_req_ids:
            unfinished.pop(name, None)
        return batch_changed

    def _execute_model(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        results = stock(*args, **kwargs)
        hidden_states, *others = results
        if not self.runner.input_batch.num_prompt_logprobs:
            return results
        return hidden_states.clone(), *others  # The graph writes its output to the same memory each time.


def _deliver_tokens_in_flight() -> None:
    """vLLM calls a token stale if its request was preempted meanwhile, and its own scheduler delivers those."""
    scheduler: Any = getattr(sys.modules[_SCHEDULER], "HPUAsyncScheduler", None)
    if (stock := getattr(scheduler, "_update_request_with_output", None)) is None:
        return

    @functools.wraps(stock)
    def update(self: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("is_stale"):
            return super(scheduler, self)._update_request_with_output(*args, **kwargs)
        return stock(self, *args, **kwargs)

    scheduler._update_request_with_output = update
