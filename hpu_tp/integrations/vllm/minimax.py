"""Applies HPU_TP_QK_NORM to MiniMax-M2's attention: vLLM's own, vllm-gaudi's or the fork's."""

import functools
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hpu_tp.errors import InputError
from hpu_tp.integrations.vllm.hook_points import find, moved, require_parameters
from hpu_tp.models.qk_norm import AllReduce, QkNorm
from hpu_tp.settings import Settings

_PARTS = {"qkv_proj", "q_norm", "k_norm", "rotary_emb", "attn", "o_proj"}
_SIZES = {"total_num_heads", "total_num_kv_heads", "head_dim", "hidden_size", "q_size", "kv_size"}
# Every name that a known version's forward uses. Any other is a step that our forward would leave out.
_KNOWN_NAMES = _PARTS | _SIZES | {"split", "contiguous", "MiniMaxText01RMSNormTP", "forward_qk", "forward_qkv"}
_PROJECTION = re.compile(r"\.self_attn\.(?=[qkv]_proj\.(?P<parameter>\w+)$)")


@dataclass(frozen=True)
class AppliedNorms:
    norm: QkNorm
    layers: int
    extra_bytes: int
    stock_collectives: int | None
    """In one layer's norms, or None where the stock model leaves out the all-reduce that it needs."""


class _Attention(nn.Module):
    """Comes before the model's own class. All layers share it and `qk_norm`, so they can share compiled code."""

    qk_norm: QkNorm
    all_reduce: AllReduce
    qkv_proj: Any
    replicated: Any
    q_norm: Any
    k_norm: Any
    rotary_emb: Any
    attn: Any
    o_proj: Any
    q_size: int
    kv_size: int

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        norm, weights = self.qk_norm, (self.q_norm.weight, self.k_norm.weight)
        if norm.replicates(hidden_states):
            projection = self.qkv_proj if norm.strategy == "replicated" else self.replicated.qkv_proj
            widths = [norm.q_heads * norm.head_dim, norm.kv_heads * norm.head_dim, self.kv_size]
            q, k, v = projection(hidden_states)[0].split(widths, dim=-1)
            q, k = norm.from_full(q, k, *weights)
        else:
            q, k, v = self.qkv_proj(hidden_states)[0].split([self.q_size, self.kv_size, self.kv_size], dim=-1)
            q, k = norm.from_shards(q, k, *weights, self.all_reduce)
        q, k = self.rotary_emb(positions, q, k)
        return self.o_proj(self.attn(q, k, v))[0]


def apply_qk_norm(model: nn.Module, vllm_config: Any, settings: Settings) -> AppliedNorms | None:
    """Call it before the weights are loaded. Returns None for any other model."""
    family = {name: module for name, module in model.named_modules() if "MiniMaxM2" in type(module).__name__}
    attentions: dict[str, Any] = {name: module for name, module in family.items() if hasattr(module, "q_norm")}
    if not family:
        return None
    if not attentions:
        raise moved(f"{type(model).__name__} has no attention layer with a q_norm")
    for attention in attentions.values():
        _check_known(attention)

    first = next(iter(attentions.values()))
    stock_collectives = _stock_collectives(first)
    group = find("vllm.distributed", "get_tp_group")()
    norm = QkNorm(
        strategy=settings.qk_norm,
        q_heads=first.total_num_heads,
        kv_heads=first.total_num_kv_heads,
        head_dim=first.head_dim,
        rank=group.rank_in_group,
        size=group.world_size,
        eps=first.q_norm.variance_epsilon,
        max_replicated_tokens=settings.qk_norm_tokens,
    )
    if norm.needs_full_projections:
        _check_replicable(vllm_config, norm)

    bytes_before = _parameter_bytes(model)
    for name, attention in attentions.items():
        _convert(attention, name, norm, vllm_config.quant_config)
    if norm.strategy == "adaptive":
        _load_projections_twice(model, {name for name, _ in first.replicated.qkv_proj.named_parameters()})
    return AppliedNorms(norm, len(attentions), _parameter_bytes(model) - bytes_before, stock_collectives)


def _check_known(attention: nn.Module) -> None:
    kind = type(attention)
    require_parameters(kind.forward, "self", "positions", "hidden_states")
    if missing := sorted(name for name in _PARTS | _SIZES if not hasattr(attention, name)):
        raise moved(f"{kind.__name__} has no {', '.join(missing)}")
    if unknown := sorted(set(kind.forward.__code__.co_names) - _KNOWN_NAMES):
        raise moved(f"{kind.__name__}.forward does more than the versions it knows ({', '.join(unknown)})")
    if not hasattr(attention.q_norm, "variance_epsilon"):
        raise moved(f"{type(attention.q_norm).__name__} has no variance_epsilon")


def _stock_collectives(attention: Any) -> int | None:
    called = type(attention).forward.__code__.co_names
    if "forward_qk" in called:  # From vLLM 0.24 on, this method no longer all-reduces.
        return 1 if any("all_reduce" in name for name in attention.q_norm.forward_qk.__code__.co_names) else None
    return 1 if "forward_qkv" in called else 2


def _check_replicable(vllm_config: Any, norm: QkNorm) -> None:
    """These features read or write the q/k projection by its stock shape."""
    load_format = vllm_config.load_config.load_format
    load_format = str(getattr(load_format, "value", load_format))
    quantization = vllm_config.model_config.quantization
    conflicts = {
        "LoRA": vllm_config.lora_config is not None,
        "Intel Neural Compressor (QUANT_CONFIG)": bool(os.environ.get("QUANT_CONFIG")),
        f"{quantization} quantization": quantization not in (None, "fp8", "compressed-tensors"),
        f"the {load_format} load format": "sharded" in load_format or load_format == "tensorizer",
    }
    for feature, in_use in conflicts.items():
        if in_use:
            raise InputError(f"HPU_TP_QK_NORM={norm.strategy} does not work with {feature}: use HPU_TP_QK_NORM=fused")


def _convert(attention: Any, name: str, norm: QkNorm, quant_config: Any) -> None:
    attention.__class__ = _subclass_of(attention.__class__)
    attention.qk_norm = norm
    _reshard(attention.q_norm, norm.q_channels)
    _reshard(attention.k_norm, norm.k_channels)
    if norm.needs_full_projections:
        from hpu_tp.integrations.vllm.replicated_linear import ReplicatedQkLinear

        wide = ReplicatedQkLinear(
            attention.hidden_size,
            norm,
            bias=attention.qkv_proj.bias is not None,
            quant_config=quant_config,
            # The checkpoint's quantization settings name this layer.
            prefix=getattr(attention.qkv_proj, "prefix", f"{name}.qkv_proj"),
        )
        if norm.strategy == "replicated":
            attention.qkv_proj = wide
        else:
            attention.replicated = nn.ModuleDict({"qkv_proj": wide})


@functools.cache
def _subclass_of(stock: type) -> type:
    all_reduce = find("vllm.distributed", "tensor_model_parallel_all_reduce")
    # The name stays, since the runners and Intel Neural Compressor recognise modules by it.
    return type(stock.__name__, (_Attention, stock), {"all_reduce": staticmethod(all_reduce), "__module__": __name__})


def _reshard(norm_layer: Any, channels: slice) -> None:
    """The Gaudi models cut the k weight into TP pieces, which is wrong once ranks share a KV head."""

    def load(param: Tensor, loaded_weight: Tensor) -> None:
        param.data.copy_(loaded_weight[channels])

    stock = norm_layer.weight
    ones = torch.ones(channels.stop - channels.start, dtype=stock.dtype, device=stock.device)
    norm_layer.weight = nn.Parameter(ones, requires_grad=False)
    norm_layer.weight.weight_loader = load


def _load_projections_twice(model: Any, parameters: set[str]) -> None:
    """Repeats each q, k and v tensor under the second projection's name, for the model's own loader to place."""
    load_weights = model.load_weights

    def repeated(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            yield name, tensor
            if (match := _PROJECTION.search(name)) and match["parameter"] in parameters:
                yield _PROJECTION.sub(".self_attn.replicated.", name), tensor

    @functools.wraps(load_weights)
    def load_both(weights: Iterable[tuple[str, Tensor]], *args: Any, **kwargs: Any) -> Any:
        return load_weights(repeated(weights), *args, **kwargs)

    model.load_weights = load_both


def _parameter_bytes(model: nn.Module) -> int:
    return sum(parameter.numel() * parameter.element_size() for parameter in model.parameters())
