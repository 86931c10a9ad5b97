"""Lets the sampler find `top_k` and `top_p` among a few candidates, with no sort of the whole vocabulary."""

import torch

from hpu_tp.integrations.vllm.corrections.sampling.logits import CANDIDATES, truncated
from hpu_tp.integrations.vllm.hook_points import DeclinedError
from hpu_tp.integrations.vllm.parts import Part, on_all_ranks


class TopKWithoutSort(Part):
    name = "top_k"

    def after_wrapping(self) -> None:
        if (sampler := getattr(self.runner, "hpu_tp_sampler", None)) is None:
            raise DeclinedError("the runner's own sampler is in use")
        vocabulary = self.vllm_config.model_config.get_vocab_size()
        if vocabulary <= CANDIDATES:
            raise DeclinedError("the vocabulary is too small to gain from it")
        with on_all_ranks():  # Each rank samples for itself, and all must draw the same tokens.
            _prove(vocabulary, self.runner.device)
        sampler.avoids_sorting = True

    def describe(self) -> str:
        return f"A top_k of up to {CANDIDATES} needs no sort of the vocabulary."


@torch.inference_mode()
def _prove(vocabulary: int, device: torch.device) -> None:
    """Beside the sort, on this device. The logits are whole quarters, so that there are ties at every edge."""
    logits = (8 * torch.randn(4, vocabulary, generator=torch.Generator().manual_seed(0))).round() / 4
    top_k = torch.tensor([[1], [40], [CANDIDATES], [vocabulary]])
    top_p = torch.tensor([[1.0], [0.95], [0.5], [1.0]])
    operands = [each.to(device) for each in (logits, top_k - 1, top_p)]
    if not torch.equal(truncated(*operands, sorts=False).cpu(), truncated(*operands, sorts=True).cpu()):
        raise DeclinedError("on this device it keeps other tokens than the sort does")
