"""vLLM's own MiniMax-M2 under the plugin, with no engine, for a vLLM or a pipeline that no runner supports.

The groups, loader and layers are vLLM's, and the platform and communicator vllm-gaudi's. Attention and the experts are
plain torch.
"""

import importlib
import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from tools.runner.checkpoints import PROMPTS

VARIABLES = {"VLLM_PLUGINS": "hpu,hpu_tp"}


def preload() -> None:
    # These are for vLLM's engine and sampler, which is where releases differ most.
    patches: Any = SimpleNamespace(apply=lambda: None)
    sys.modules["vllm_gaudi.patches"] = patches
    importlib.import_module("vllm.engine.arg_utils")


def logprobs_of_prompt(config: Any) -> Tensor | None:
    """After each token of the first of PROMPTS. Only the last stage of a pipeline has them."""
    from vllm.distributed import get_pp_group
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.model_loader import get_model
    from vllm.model_executor.models import minimax_m2
    from vllm.sequence import IntermediateTensors

    torch.accelerator.empty_cache = lambda: None  # As one of the skipped patches has it.
    minimax_m2.Attention = _PlainAttention
    model = get_model(vllm_config=config).to("hpu")
    for layer in model.model.layers[model.model.start_layer : model.model.end_layer]:
        layer.block_sparse_moe = _PlainExperts(layer.block_sparse_moe, model.config.num_experts_per_tok)
    tokens, stages, received = torch.tensor(PROMPTS[0]), get_pp_group(), None
    if not stages.is_first_rank:
        sent = stages.recv_object(stages.rank_in_group - 1)
        received = IntermediateTensors({name: x.to("hpu") for name, x in sent.items()})
    with set_forward_context(None, config):
        hidden = model(tokens.to("hpu"), torch.arange(len(tokens)).to("hpu"), received)
    if stages.is_last_rank:
        return model.compute_logits(hidden).cpu().log_softmax(-1)
    stages.send_object({name: x.cpu() for name, x in hidden.items()}, stages.rank_in_group + 1)
    return None


class _PlainAttention(nn.Module):
    def __init__(self, heads: int, head_dim: int, scale: float, **options: Any) -> None:
        super().__init__()
        self.heads, self.head_dim, self.scale = heads, head_dim, scale

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (x.unflatten(-1, (-1, self.head_dim)).transpose(0, 1) for x in (q, k, v))
        k, v = (x.repeat_interleave(self.heads // len(x), dim=0) for x in (k, v))
        index = torch.arange(q.shape[1], device=q.device)
        scores = (q @ k.mT * self.scale).masked_fill(index[:, None] < index, -torch.inf)
        return (scores.softmax(-1) @ v).transpose(0, 1).flatten(1)


class _PlainExperts(nn.Module):
    def __init__(self, block: Any, count: int) -> None:
        super().__init__()
        weights = {name.rpartition(".")[2]: weight for name, weight in block.experts.named_parameters()}
        self.gate_up, self.down = weights["w13_weight"], weights["w2_weight"]
        self.router, self.bias, self.count = block.gate.weight, block.e_score_correction_bias, count

    def forward(self, x: Tensor) -> Tensor:
        from vllm.distributed import tensor_model_parallel_all_reduce

        scores = (x @ self.router.T).sigmoid()
        chosen = (scores + self.bias).topk(self.count).indices
        shares = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen))
        gate, up = (x @ self.gate_up.mT).chunk(2, dim=-1)
        outputs = (silu(gate) * up) @ self.down.mT
        return tensor_model_parallel_all_reduce((outputs * (shares / shares.sum(1, keepdim=True)).T[..., None]).sum(0))
