"""Finds the attention layers whose q/k norm spans all heads, and describes their norm."""

import math
from typing import Any

from torch import Tensor, nn

from hpu_tp.integrations.vllm import probing
from hpu_tp.integrations.vllm.hook_points import DeclinedError
from hpu_tp.integrations.vllm.parts import on_all_ranks
from hpu_tp.models.qk_norm import QkNorm

STEPS = ("qkv_proj", "rotary_emb", "attn", "o_proj")
_SIZES = ("total_num_heads", "total_num_kv_heads", "head_dim", "q_size", "kv_size")


def layers_with_wide_norm(model: nn.Module) -> list[Any]:
    """Declines unless there are some, and ranks share them."""
    if probing.tensor_parallel_group().world_size == 1:
        raise DeclinedError("the model is not tensor-parallel")
    layers = [module for module in model.modules() if _has_wide_norm(module)]
    if not layers:
        raise DeclinedError("the model has no q/k norm that spans all heads")
    return layers


def _has_wide_norm(module: Any) -> bool:
    """A norm of each head alone, as in Qwen3, needs no collective."""
    weight = getattr(getattr(module, "q_norm", None), "weight", None)
    if weight is None or not hasattr(module, "k_norm"):
        return False
    return has_sharded_norm(module) or weight.shape[-1] > getattr(module, "head_dim", math.inf)


def has_sharded_norm(layer: Any) -> bool:
    """As in MiniMax-M2. OLMo gathers q and k for an ordinary norm instead."""
    return hasattr(layer.q_norm, "tp_world")


def require_known_build(layers: list[Any]) -> None:
    """The functions below and the probes need this. It declines on all ranks or on none."""
    with on_all_ranks():
        for layer in layers:
            if missing := [name for name in (*STEPS, *_SIZES) if not hasattr(layer, name)]:
                raise DeclinedError(f"{type(layer).__name__} has no {', '.join(missing)}")
            if len(layer.q_norm.weight) not in (layer.q_size, layer.total_num_heads * layer.head_dim):
                raise DeclinedError(f"the q norm of {type(layer).__name__} has no weight for each channel")


def norm_of(layer: Any, strategy: str = "fused") -> QkNorm:
    group = probing.tensor_parallel_group()
    return QkNorm(
        strategy=strategy,
        q_heads=layer.total_num_heads,
        kv_heads=layer.total_num_kv_heads,
        head_dim=layer.head_dim,
        rank=group.rank_in_group,
        size=group.world_size,
        eps=layer.q_norm.variance_epsilon,
    )


def own_weights(layer: Any, norm: QkNorm) -> tuple[Tensor, Tensor]:
    """This rank's channels of the two norms' weights, which a model may hold whole."""
    q_weight = layer.q_norm.weight
    k_weight = layer.k_norm.weight
    if q_weight.shape[0] != layer.q_size:
        q_weight = q_weight[norm.q_channels]
    if k_weight.shape[0] != layer.kv_size:
        k_weight = k_weight[norm.k_channels]
    return q_weight, k_weight
