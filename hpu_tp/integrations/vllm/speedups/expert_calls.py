"""vllm-gaudi's MoE layers, and sample calls of their experts for the speed-ups' proofs."""

from typing import Any

import torch
from torch import Tensor, nn

from hpu_tp.integrations.vllm.hook_points import DeclinedError, find
from hpu_tp.integrations.vllm.probing import noise


def expert_layers(model: nn.Module) -> list[Any]:
    """Those that hold the stacked weights, with vllm-gaudi's own operator as `moe_op`.

    Neural Compressor's operators are left out: they communicate, and would calibrate on a sample.
    """
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "moe_op")]
    if not layers:
        raise DeclinedError("the model has no experts that vllm-gaudi runs")
    own_operator = find("vllm_gaudi.extension.ops", "VllmMixtureOfExpertsOpBase")
    if not all(isinstance(layer.moe_op, own_operator) for layer in layers):
        raise DeclinedError("the experts have an operator of another kind, as with 4-bit weights or Neural Compressor")
    return layers


def sample_call(layer: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Arguments for `layer.moe_op`: enough tokens to reach every expert on this rank, their experts and shares."""
    op = layer.moe_op
    config = layer.moe_config
    per_token = min(layer.top_k, op.num_experts)
    tokens = -(-op.num_experts // per_token)
    experts = op.experts_min + torch.arange(tokens * per_token, device="cpu").view(tokens, -1) % op.num_experts
    hidden = noise(tokens, config.hidden_dim).to(config.in_dtype)
    shares = noise(tokens, per_token).softmax(-1).to(config.in_dtype)
    device = next(layer.parameters()).device
    return hidden.to(device), experts.to(device), shares.to(device)


def bits_of(result: Tensor) -> bytes:
    """This waits for the device, which `synchronize` may not."""
    return result.cpu().contiguous().view(torch.uint8).numpy().tobytes()
