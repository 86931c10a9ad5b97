"""Applies HPU_TP_QK_NORM to attention layers that a probe has shown to do the plain maths and nothing else."""

import contextlib
import dataclasses
import functools
import os
from typing import Any

from torch import Tensor, nn

from hpu_tp.errors import InputError
from hpu_tp.integrations.vllm import attention, attention_probe, qkv_layers
from hpu_tp.integrations.vllm.hook_points import DeclinedError, find
from hpu_tp.integrations.vllm.kv_memory import has_room_for_the_cache
from hpu_tp.integrations.vllm.layer_factors import LayerFactors
from hpu_tp.integrations.vllm.parts import Part, on_all_ranks
from hpu_tp.integrations.vllm.weight_writes import check_after_possible_writes
from hpu_tp.models.qk_factor import QkFactor
from hpu_tp.models.qk_norm import AllReduce, QkNorm

_LONGEST_PROBE = 8192


class _WithOurNorm(nn.Module):
    """Comes before the model's own class. All layers share it and `qk_norm`, so they can share compiled code."""

    qk_norm: QkNorm
    qk_factor: QkFactor
    rounding: qkv_layers.Rounding
    all_reduce: AllReduce
    qkv_proj: Any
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
        q_weight, k_weight = attention.own_weights(self, norm)
        if norm.replicates(hidden_states):
            rounded = self.rounding(self.qkv_proj, hidden_states.reshape(-1, hidden_states.shape[-1]))
            q, k = norm.from_factor(q, k, q_weight, k_weight, self.qk_factor(*rounded))
        else:
            q, k = norm.from_shards(q, k, q_weight, k_weight, self.all_reduce)
        return q, k, v


class ChosenQkNorm(Part):
    name = "qk_norm"
    adapts_drafts = True

    _factors: LayerFactors | None = None
    _why_fused: str | None = None

    def after_loading(self) -> None:
        self._layers = attention.layers_with_wide_norm(self.model)
        try:
            self._require_plain_layers()
        except DeclinedError as error:
            self._refuse_if_demanded(str(error))
            raise

        norm = attention.norm_of(self._layers[0], self.settings.qk_norm)
        norm = dataclasses.replace(norm, max_replicated_tokens=self.settings.qk_norm_tokens)
        if norm.needs_full_projections:
            try:
                self._factors = self._make_factors(norm)
            except DeclinedError as error:
                self._refuse_if_demanded(str(error))
                self._why_fused = str(error)
                norm = dataclasses.replace(norm, strategy="fused")

        for layer in self._layers:
            layer.__class__ = _subclass_of(layer.__class__)
            layer.qk_norm = norm
        if self._factors:
            self._factors.attach()
        if self._factors and self.runner:
            with contextlib.suppress(DeclinedError):  # The fork's older engine has only `load_weights` to tell us.
                check_after_possible_writes(self.runner, self._factors.follow_weights)

    def after_reloading(self) -> None:
        if self._factors:
            self._factors.follow_weights()

    def describe(self) -> str:
        norm = self._layers[0].qk_norm
        count = len(self._layers)
        all_reduces = {"split": 2 * count, "fused": count}.get(norm.strategy, 0)
        text = f"The q/k norm is {norm.strategy} in {count} layers: {all_reduces} all-reduces per forward pass"
        if norm.strategy == "adaptive":
            text += f" up to {norm.max_replicated_tokens} tokens and {count} above"
        if self._factors:
            text += f". Its factors take {self._factors.nbytes / 2**20:.1f} MiB on each rank"
        if self._why_fused:
            text += f". It is not adaptive, because {self._why_fused}"
        return text + "."

    def _require_plain_layers(self) -> None:
        """Our forward takes the place of theirs, so it must leave nothing out, in any layer or at any size."""
        attention.require_known_build(self._layers)
        first = self._layers[0]
        if any("forward" in vars(layer) for layer in self._layers):
            raise DeclinedError("something has given an attention layer a forward of its own")
        longest = min(self.vllm_config.scheduler_config.max_num_batched_tokens, _LONGEST_PROBE)
        probes = [(first, 1, 1), (first, 1, longest)] + [(layer, 8, 1) for layer in self._layers]
        for layer, batch, length in probes:
            if not attention_probe.is_plain(layer, batch, length):
                raise DeclinedError(f"{type(layer).__name__}.forward does more than the plain maths")
        epsilons = {norm.variance_epsilon for layer in self._layers for norm in (layer.q_norm, layer.k_norm)}
        if len(epsilons) > 1 or len(set(map(attention.norm_of, self._layers))) > 1:
            raise DeclinedError("its attention layers are not all alike")

    def _make_factors(self, norm: QkNorm) -> LayerFactors:
        if lora := self.vllm_config.lora_config:
            targets = getattr(lora, "target_modules", None)
            if not targets or any(target.endswith(("q_proj", "k_proj", "v_proj")) for target in targets):
                raise DeclinedError("LoRA changes q_proj and k_proj for each request")
        if self.runner is None and os.environ.get("QUANT_CONFIG"):
            raise DeclinedError("a runner that the plugin does not know may quantize the weights later (QUANT_CONFIG)")

        with on_all_ranks():
            factors = LayerFactors(self._layers, norm)
            # They have been allocated, so the free memory already lacks them.
            values_per_token = sum(2 * layer.kv_size for layer in self._layers)
            if norm.strategy == "adaptive" and not has_room_for_the_cache(self.vllm_config, values_per_token):
                raise DeclinedError(
                    f"the KV cache needs the {factors.nbytes / 2**20:.1f} MiB that its factors would take"
                )
        if misfit := factors.fill():
            raise DeclinedError(misfit)
        return factors

    def _refuse_if_demanded(self, reason: str) -> None:
        if self.settings.qk_norm == "replicated":
            raise InputError(f"HPU_TP_QK_NORM=replicated cannot apply, because {reason}: use adaptive or fused")


@functools.cache
def _subclass_of(stock: type) -> type:
    all_reduce = find("vllm.distributed", "tensor_model_parallel_all_reduce")
    # The name stays, since the runners and Intel Neural Compressor recognise modules by it.
    return type(stock.__name__, (_WithOurNorm, stock), {"all_reduce": staticmethod(all_reduce), "__module__": __name__})
