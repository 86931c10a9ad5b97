"""Keeps the sampler's settings on the device while they do not change.

In each step the runner picks its rows from tables on the device by a Python list, and each pick is a blocking upload.
Here the rows are picked on the host. A tensor is used again only if the values that it was made from are equal, so
nothing rests on request ids, slots or the runner's word that the batch is unchanged.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpu_tp.integrations.vllm.hook_points import find
from hpu_tp.integrations.vllm.known_source import require_known
from hpu_tp.integrations.vllm.parts import Part

_PENALTIES = ("frequency_penalties", "presence_penalties", "repetition_penalties")


class ResidentSampling(Part):
    name = "resident_sampling"
    subject = "the sampling metadata"

    def after_wrapping(self) -> None:
        require_known(self.runner, "_prepare_sampling", "1b2c1f9d")
        require_known(self.runner.input_batch, "make_selective_sampling_metadata", "702b729a", "e3d3a8cc", "1164dd9f")
        self.runner._prepare_sampling = SamplingInputs(self.runner).prepare_sampling

    def describe(self) -> str:
        return "Sampling settings stay on the device."


class _Resident(NamedTuple):
    made_from: object
    tensor: Tensor
    version: int


class SamplingInputs:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._metadata_class = find("vllm.v1.sample.metadata", "SamplingMetadata")
        self._resident: dict[str, _Resident] = {}

    def prepare_sampling(
        self,
        batch_changed: bool,
        request_ids: list[str] | None = None,
        pad_to: int | None = None,
        logits_reqs: Any = None,
    ) -> Any:
        batch = self._runner.input_batch  # The runner replaces it during start-up.
        if request_ids and self._runner.use_structured_output:
            # The logits are in the order of the slots, but most releases list the prompts before the decodes here.
            request_ids = sorted(request_ids, key=batch.req_id_to_index.__getitem__)
        rows = self._runner._generate_req_id_output_token_ids_lst(request_ids, pad_to, logits_reqs)
        slots = [batch.req_id_to_index[request_id] for request_id, _ in rows]
        requests = [self._runner.requests[request_id] for request_id, _ in rows]
        return self._metadata_class(
            temperature=self._column(batch, "temperature", slots),
            top_p=None if batch.no_top_p else self._column(batch, "top_p", slots),
            top_k=None if batch.no_top_k else self._column(batch, "top_k", slots),
            **{name: None if batch.no_penalties else self._column(batch, name, slots) for name in _PENALTIES},
            prompt_token_ids=self._prompts(batch, slots, requests),
            allowed_token_ids_mask=self._forbidden_tokens(batch, requests),
            generators=_by_row(batch.generators, slots),
            bad_words_token_ids=_by_row(batch.bad_words_token_ids, list(dict.fromkeys(slots))),  # Not for padding.
            output_token_ids=[tokens for _, tokens in rows],
            all_greedy=batch.all_greedy,
            all_random=batch.all_random,
            no_penalties=batch.no_penalties,
            max_num_logprobs=batch.max_num_logprobs,
            logitsprocs=batch.logitsprocs,
        )

    def _column(self, batch: Any, name: str, slots: list[int]) -> Tensor:
        values = getattr(batch, f"{name}_cpu").take(slots)
        return self._on_device(name, values.tobytes(), lambda: torch.from_numpy(values))

    def _prompts(self, batch: Any, slots: list[int], requests: list[Any]) -> Tensor | None:
        if batch.no_penalties:
            self._resident.pop("prompts", None)
            return None
        lengths = batch.num_prompt_tokens.take(slots).tolist()
        width = int(batch.num_prompt_tokens[: batch.num_reqs].max())

        def padded() -> Tensor:
            tokens = batch.token_ids_cpu_tensor[slots, :width].long()
            return tokens.masked_fill_(torch.arange(width) >= torch.tensor(lengths)[:, None], batch.vocab_size)

        # A list compares at once with itself. After a preemption, the prompt goes on with the output so far.
        prompts = [
            (request.prompt_token_ids, batch.token_ids_cpu[slot, len(request.prompt_token_ids) : length].tobytes())
            for request, slot, length in zip(requests, slots, lengths, strict=True)
        ]
        return self._on_device("prompts", (width, lengths, prompts), padded)

    def _forbidden_tokens(self, batch: Any, requests: list[Any]) -> Tensor | None:
        if batch.no_allowed_token_ids:
            self._resident.pop("mask", None)
            return None
        # Not from the batch's own mask: when two requests swap slots, both end up with the same row of it.
        allowed = [request.sampling_params.allowed_token_ids for request in requests]

        def mask() -> Tensor:
            forbidden = torch.zeros(len(allowed), batch.vocab_size, dtype=torch.bool)
            for row, tokens in zip(forbidden, allowed, strict=True):
                if tokens:
                    row.fill_(True)[tokens] = False
            return forbidden

        return self._on_device("mask", allowed, mask)

    def _on_device(self, name: str, made_from: object, make: Callable[[], Tensor]) -> Tensor:
        kept = self._resident.get(name)
        if kept is None or kept.made_from != made_from or kept.tensor._version != kept.version:
            # Only a tensor made outside inference mode counts the writes to it, should a sampler make any.
            with torch.inference_mode(False):
                tensor = make().to(self._runner.device, non_blocking=True)
            kept = self._resident[name] = _Resident(made_from, tensor, tensor._version)
        return kept.tensor


def _by_row(by_slot: dict[int, Any], slots: list[int]) -> dict[int, Any]:
    return {row: by_slot[slot] for row, slot in enumerate(slots) if by_slot.get(slot) is not None} if by_slot else {}
