"""Applies HPU_TP_QK_NORM to attention layers whose q/k norm spans all heads, and corrects those that get it wrong."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpu_tp.collectives.stock import Stock
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.integrations.vllm import qkv_layers
from hpu_tp.integrations.vllm.hook_points import DeclinedError, find, require_parameters
from hpu_tp.integrations.vllm.kv_memory import has_room_for_the_cache
from hpu_tp.integrations.vllm.parts import Part, on_all_ranks
from hpu_tp.models.qk_factor import FP8, QkFactor, fill
from hpu_tp.models.qk_norm import REPLICATING, AllReduce, QkNorm

_STEPS = {"qkv_proj", "rotary_emb", "attn", "o_proj"}
_ATTRIBUTES = _STEPS | {"q_norm", "k_norm", "total_num_heads", "total_num_kv_heads", "head_dim", "q_size", "kv_size"}


class _Family(NamedTuple):
    """A way of writing project, normalise, rotate, attend, project. To support another model, add its way below."""

    recognises: Callable[[Any], bool]
    methods: tuple[str, ...]
    """Those of the attention class that ours replaces."""
    names: set[str]
    """What else they may mention. Any other name is a step that our forward would leave out."""
    stock_collectives: Callable[[Any], int]
    """In one layer's norms. With none, the stock model is wrong."""


def _minimax_collectives(attention: Any) -> int:
    called = type(attention).forward.__code__.co_names
    if "forward_qk" in called:  # From vLLM 0.24 on, this method no longer all-reduces.
        return int(any("all_reduce" in name for name in attention.q_norm.forward_qk.__code__.co_names))
    return 1 if "forward_qkv" in called else 2


_FAMILIES = (
    # MiniMax-M2 shards the norms' weights, and sums the mean squares.
    _Family(
        lambda attention: hasattr(attention.q_norm, "tp_world"),
        ("forward",),
        {"MiniMaxText01RMSNormTP", "forward_qk", "forward_qkv"},
        _minimax_collectives,
    ),
    # OLMo-2, OLMo-3 and OLMoE gather q and k for an ordinary norm.
    _Family(
        lambda attention: (
            hasattr(attention, "_apply_qk_norm")
            and isinstance(attention.q_norm, find("vllm.model_executor.layers.layernorm", "RMSNorm"))
        ),
        ("forward", "_apply_qk_norm"),
        {"tp_size", "tp_rank", "tensor_model_parallel_all_gather", "partial", "split_tensor_along_last_dim"},
        lambda attention: 2,
    ),
)


class _WithOurNorm(nn.Module):
    """Comes before the model's own class. All layers share it and `qk_norm`, so they can share compiled code."""

    qk_norm: QkNorm
    qk_factor: QkFactor
    rounding: qkv_layers.Rounding
    all_reduce: AllReduce
    qkv_proj: Any
    q_norm: Any
    k_norm: Any
    rotary_emb: Any
    attn: Any
    o_proj: Any
    q_size: int
    kv_size: int

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        q, k, v = self.normalised_qkv(hidden_states)
        q, k = self.rotary_emb(positions, q, k)
        return self.o_proj(self.attn(q, k, v))[0]

    def normalised_qkv(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        norm = self.qk_norm
        q, k, v = self.qkv_proj(hidden_states)[0].split([self.q_size, self.kv_size, self.kv_size], dim=-1)
        weights = _own(self.q_norm.weight, norm.q_channels), _own(self.k_norm.weight, norm.k_channels)
        if norm.replicates(hidden_states):
            rounded = self.rounding(self.qkv_proj, hidden_states.reshape(-1, hidden_states.shape[-1]))
            return *norm.from_factor(q, k, *weights, self.qk_factor(*rounded)), v
        return *norm.from_shards(q, k, *weights, self.all_reduce), v


def _own(weight: Tensor, channels: slice) -> Tensor:
    return weight if weight.shape[0] == channels.stop - channels.start else weight[channels]


class WideQkNorm(Part):
    name = "qk_norm"
    subject = "the q/k norm"
    corrects_stock = adapts_drafts = True

    _layers: tuple[Any, ...] = ()
    _why_fused: str | None = None

    def before_weights(self) -> None:
        self._group = find("vllm.distributed", "get_tp_group")()
        layers: list[Any] = [module for module in self.model.modules() if _has_wide_norm(module)]
        if self._group.world_size == 1 or not layers:
            return
        try:
            with on_all_ranks():
                self._stock_collectives = min(_family_of(layer).stock_collectives(layer) for layer in layers)
                if len(set(map(_dimensions, layers))) > 1:
                    raise DeclinedError("its attention layers are not all alike")
        except DeclinedError as error:
            self._refuse_if_demanded(str(error))
            raise
        first, size = layers[0], self._group.world_size
        # These models cut k's norm into one piece for each rank, which fails once ranks share a KV head.
        self._miscuts_k = size > first.total_num_kv_heads and len(first.k_norm.weight) != first.kv_size
        strategy = self.settings.qk_norm
        if self.settings.mode == "off":
            if self._stock_collectives and not self._miscuts_k:
                return
            strategy = "split" if self._stock_collectives == 2 else "fused"
        self._wanted = QkNorm(
            strategy=strategy,
            q_heads=first.total_num_heads,
            kv_heads=first.total_num_kv_heads,
            head_dim=first.head_dim,
            rank=self._group.rank_in_group,
            size=size,
            eps=first.q_norm.variance_epsilon,
            max_replicated_tokens=self.settings.qk_norm_tokens,
        )
        if strategy in REPLICATING and (conflict := self._conflict()):
            self._fall_back(conflict)

        self._layers, self._width = tuple(layers), first.qkv_proj.input_size
        until_factored = dataclasses.replace(self._wanted, strategy="fused" if strategy in REPLICATING else strategy)
        for layer in layers:
            layer.__class__ = _subclass_of(layer.__class__)
            layer.qk_norm = until_factored
            if self._miscuts_k:
                _reshard(layer.k_norm, self._wanted.k_channels)

    def after_loading(self) -> None:
        if not self._layers or not self._wanted.needs_full_projections or self._why_fused:
            return
        try:
            with on_all_ranks():
                factors = [self._empty_factor(layer) for layer in self._layers]
                self._require_room(sum(factor.nbytes for factor in factors))
        except DeclinedError as error:
            self._fall_back(str(error))
            return
        if misfit := self._fill(factors):
            self._fall_back(misfit)
            return
        for layer, factor in zip(self._layers, factors, strict=True):
            layer.qk_norm, layer.qk_factor = self._wanted, factor

    def after_reloading(self) -> None:
        factors = self._factors()
        # Graphs have been captured with the factors in them, so it is too late for the fused norm.
        if factors and (misfit := self._fill(factors)):
            raise HpuTpError(f"with the reloaded weights, {misfit}: check them, or restart with HPU_TP_QK_NORM=fused")

    def describe(self) -> str:
        if not self._layers:
            return ""
        norm, count = self._layers[0].qk_norm, len(self._layers)
        cost = f"{({'split': 2, 'fused': 1}).get(norm.strategy, 0) * count} all-reduces per forward pass"
        if norm.strategy == "adaptive":
            cost += f" up to {norm.max_replicated_tokens} tokens and {count} above"
        if self._stock_collectives:
            cost += f", where the stock model has {self._stock_collectives * count} collectives"
        sentences = [f"The q/k norm is {norm.strategy} in {count} layers: {cost}."]
        if factors := self._factors():
            sentences.append(
                f"Its factors take {sum(factor.nbytes for factor in factors) / 2**20:.1f} MiB on each rank."
            )
        if self._why_fused:
            sentences.append(f"It is not adaptive, because {self._why_fused}.")
        if not self._stock_collectives:
            sentences.append("This corrects the stock model, which normalises each rank's heads alone.")
        if self._miscuts_k:
            sentences.append("This corrects the stock model's k norm, which fails with more ranks than KV heads.")
        return " ".join(sentences)

    def _require_room(self, nbytes: int) -> None:
        # The factors have been allocated, so the free memory already lacks them.
        values_per_token = sum(2 * layer.kv_size for layer in self._layers)
        if self.settings.qk_norm == "adaptive" and not has_room_for_the_cache(self.vllm_config, values_per_token):
            raise DeclinedError(f"the KV cache needs the {nbytes / 2**20:.1f} MiB that its factors would take")

    def _conflict(self) -> str | None:
        if lora := self.vllm_config.lora_config:
            targets = getattr(lora, "target_modules", None)
            if not targets or any(target.endswith(("q_proj", "k_proj", "v_proj")) for target in targets):
                return "LoRA changes q_proj and k_proj for each request"
        if self.runner is None and os.environ.get("QUANT_CONFIG"):
            return "a runner that the plugin does not know may quantize the weights later (QUANT_CONFIG)"
        return None

    def _fall_back(self, reason: str) -> None:
        self._refuse_if_demanded(reason)
        self._why_fused = reason

    def _refuse_if_demanded(self, reason: str) -> None:
        if self.settings.qk_norm == "replicated" and self.settings.mode != "off":
            raise InputError(f"HPU_TP_QK_NORM=replicated cannot apply, because {reason}: use adaptive or fused")

    def _factors(self) -> list[QkFactor]:
        return [layer.qk_factor for layer in self._layers if hasattr(layer, "qk_factor")]

    def _empty_factor(self, layer: Any) -> QkFactor:
        """Runs the layer and the factor once, so that what this device cannot do shows before any collective."""
        dtype, device = layer.q_norm.weight.dtype, layer.q_norm.weight.device
        try:
            x = torch.randn(8, self._width, generator=torch.Generator().manual_seed(0)).to(dtype).to(device)
            layer.rounding = qkv_layers.rounding_of(layer.qkv_proj, x)
            values, scale = layer.rounding(layer.qkv_proj, x)
            fp8, has_bias = values.dtype == FP8 and device.type == "hpu", layer.qkv_proj.bias is not None
            factor = QkFactor(self._wanted, self._width, dtype, fp8=fp8, has_bias=has_bias).to(device)
            with torch.no_grad():
                torch.cat(factor(values, scale)).cpu()
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            raise DeclinedError(f"its factor does not run with {type(layer.qkv_proj).__name__} ({cause})") from error
        return factor

    def _fill(self, factors: list[QkFactor]) -> str | None:
        projections = [qkv_layers.projection(layer.qkv_proj, layer.rounding) for layer in self._layers]
        # These collectives are no part of a step, so no plan should have to know them.
        return fill(factors, projections, self._wanted, Stock(self._group.device_group))


def _has_wide_norm(module: Any) -> bool:
    """A norm of each head alone, as in Qwen3, needs no collective."""
    weight = getattr(getattr(module, "q_norm", None), "weight", None)
    if weight is None or not hasattr(module, "k_norm") or not hasattr(module, "head_dim"):
        return False
    return hasattr(module.q_norm, "tp_world") or weight.shape[-1] > module.head_dim


def _dimensions(attention: Any) -> tuple[float, ...]:
    heads = attention.total_num_heads, attention.total_num_kv_heads, attention.head_dim
    return *heads, attention.qkv_proj.input_size, attention.q_norm.variance_epsilon


def _family_of(attention: Any) -> _Family:
    kind = type(attention)
    if missing := sorted(name for name in _ATTRIBUTES if not hasattr(attention, name)):
        raise DeclinedError(f"{kind.__name__} has no {', '.join(missing)}")
    family = next((family for family in _FAMILIES if family.recognises(attention)), None)
    epsilons = {getattr(norm, "variance_epsilon", None) for norm in (attention.q_norm, attention.k_norm)}
    if family is None or len(epsilons) > 1 or None in epsilons or not hasattr(attention.qkv_proj, "input_size"):
        raise DeclinedError(f"{kind.__name__} is not built like the attention of MiniMax-M2 or OLMo-2")
    require_parameters(kind.forward, "self", "positions", "hidden_states")
    used = {name for method in family.methods for name in getattr(kind, method).__code__.co_names}
    known = _ATTRIBUTES | family.names | {*family.methods, "split", "contiguous"}
    if odd := sorted(used - known | _STEPS - used):
        wrong = "" if family.stock_collectives(attention) else ", though it seems to lack the all-reduce that it needs"
        raise DeclinedError(f"{kind.__name__}.forward differs from the known versions in {', '.join(odd)}{wrong}")
    return family


@functools.cache
def _subclass_of(stock: type) -> type:
    all_reduce = find("vllm.distributed", "tensor_model_parallel_all_reduce")
    # The name stays, since the runners and Intel Neural Compressor recognise modules by it.
    return type(stock.__name__, (_WithOurNorm, stock), {"all_reduce": staticmethod(all_reduce), "__module__": __name__})


def _reshard(norm_layer: Any, channels: slice) -> None:
    def load(param: Tensor, loaded_weight: Tensor) -> None:
        param.data.copy_(loaded_weight[channels])

    stock = norm_layer.weight
    ones = torch.ones(channels.stop - channels.start, dtype=stock.dtype, device=stock.device)
    norm_layer.weight = nn.Parameter(ones, requires_grad=False)
    norm_layer.weight.weight_loader = load
