"""Corrects penalties and `bad_words` under async scheduling, where vllm-gaudi keeps the output from the sampler.

A batch that uses either waits for the last step's tokens. No other batch does.
"""

import functools
from collections.abc import Callable
from typing import Any

from hpu_tp.integrations.vllm.parts import Part


class OutputSoFar(Part):
    name = "output_so_far"
    subject = "penalties under async scheduling"
    corrects_stock = True

    def after_wrapping(self) -> None:
        if getattr(self.runner, "use_async_scheduling", False):
            self.runner._update_states = functools.partial(_update_states, self.runner, self.runner._update_states)

    def describe(self) -> str:
        return "It lets penalties see the output so far." * getattr(self.runner, "use_async_scheduling", False)


def _update_states(runner: Any, stock: Callable[[Any], bool], scheduler_output: Any) -> bool:
    batch_changed, batch = stock(scheduler_output), runner.input_batch
    if batch.prev_req_id_to_index and (batch.bad_words_token_ids or not batch.no_penalties):
        samples = batch.prev_sampled_token_ids.tolist()
        for name in batch.req_ids:
            request = runner.requests[name]
            if name in batch.prev_req_id_to_index and request.num_tokens == request.num_computed_tokens:
                request.output_token_ids.append(samples[batch.prev_req_id_to_index[name]])
    return batch_changed
