"""Keeps a prompt from reading a block of the prefix cache before another request of the same step has written it.

vLLM counts a block as cached once its writing is scheduled. But the runner takes prompts one by one, in the order of
their slots, and decodes last. What the early reader then computes goes into the cache, and harms later requests too.
"""

import copy
from collections.abc import Callable
from typing import Any

from hpu_tp.integrations.vllm.hook_points import DeclinedError, runner_method, wrap_method
from hpu_tp.integrations.vllm.parts import Part


class SharedPrefixes(Part):
    name = "shared_prefixes"
    corrects_stock = True
    _starting_early: frozenset[str] = frozenset()  # The prompts of this step that compute one token more.

    def after_wrapping(self) -> None:
        if not self.vllm_config.cache_config.enable_prefix_caching:
            raise DeclinedError("prefix caching is off")
        runner_method(self.runner, "_extract_prefill_batch_contents")
        wrap_method(self.runner, "_get_prompts_and_decodes", self._writers_first)
        if not getattr(self.runner, "num_mamba_like_layers", 0):  # A recurrent layer cannot take a token twice.
            wrap_method(self.runner, "_extract_prefill_batch_contents", self._ahead_of_decodes)
        if hasattr(self.runner, "_gather_mm_embeddings"):
            wrap_method(self.runner, "_gather_mm_embeddings", self._place_images)

    def describe(self) -> str:
        return "No prompt reads a cached block before it is written."

    def _writers_first(self, stock: Callable[[Any], Any], scheduler_output: Any) -> Any:
        """A block's writer has less context than its readers."""
        batch = self.runner.input_batch
        kinds = stock(scheduler_output)
        slots = batch.req_id_to_index
        order = sorted(kinds.prompt_req_ids, key=lambda name: batch.num_computed_tokens_cpu[slots[name]])
        if order == kinds.prompt_req_ids:
            return kinds
        for slot, name in enumerate(order, start=len(kinds.decode_req_ids)):
            if slots[name] != slot:
                batch.swap_states(slots[name], slot)
        return stock(scheduler_output)

    def _ahead_of_decodes(
        self,
        stock: Callable[..., Any],
        num_prefills: int,
        num_decodes: int,
        scheduled: list[int],
        *args: Any,
        **kw: Any,
    ) -> Any:
        """A prompt whose last cached token is still to be decoded computes that token itself."""
        self._starting_early = frozenset()
        if not (num_prefills and num_decodes):
            return stock(num_prefills, num_decodes, scheduled, *args, **kw)
        batch = self.runner.input_batch
        size = self.runner.block_size
        computed = batch.num_computed_tokens_cpu
        blocks = batch.block_table[0].get_cpu_tensor().numpy()

        def place(slot: int, position: int) -> tuple[int, int]:
            return blocks[slot, position // size], position % size

        unwritten = {place(slot, computed[slot]) for slot in range(num_decodes)}
        prompts = range(num_decodes, num_decodes + num_prefills)
        early = [slot for slot in prompts if computed[slot] and place(slot, computed[slot] - 1) in unwritten]
        self._starting_early = frozenset(batch.req_ids[slot] for slot in early)
        scheduled = [count + (slot in early) for slot, count in enumerate(scheduled)]
        computed[early] -= 1
        contents = stock(num_prefills, num_decodes, scheduled, *args, **kw)
        computed[early] += 1
        return contents

    def _place_images(self, stock: Callable[..., Any], scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        """The runner finds an image's place among a prompt's tokens from other counts than it took the tokens by."""
        step = copy.copy(scheduler_output)  # The scheduler may share the original.
        step.num_scheduled_tokens = dict(step.num_scheduled_tokens)
        for name in self._starting_early:
            step.num_scheduled_tokens[name] += 1
            self.runner.requests[name].num_computed_tokens -= 1
        placed = stock(step, *args, **kwargs)
        for name in self._starting_early:
            self.runner.requests[name].num_computed_tokens += 1
        return placed
