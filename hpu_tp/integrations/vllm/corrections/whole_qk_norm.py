"""From vLLM 0.24 on, `forward_qk` normalises only the heads that it is given, yet vllm-gaudi gives it one rank's."""

import functools
from typing import Any

import torch
from torch import Tensor

from hpu_tp.integrations.vllm import attention, attention_probe, probing
from hpu_tp.integrations.vllm.hook_points import DeclinedError, WrongAnswersError, find, logger
from hpu_tp.integrations.vllm.parts import Part
from hpu_tp.models.qk_norm import QkNorm


class WholeQkNorm(Part):
    """It replaces only that function, so the model's own `forward` stays, with any edits."""

    name = "whole_qk_norm"
    corrects_stock = True
    adapts_drafts = True

    def after_loading(self) -> None:
        layers = attention.layers_with_wide_norm(self.model)
        first = layers[0]
        if not attention.has_sharded_norm(first):
            raise DeclinedError("the model's q/k norm is not MiniMax-M2's")
        if self._span(layers) == "all ranks":
            raise DeclinedError("the model's q/k norm already spans all ranks")

        has_the_fault = _normalises_own_heads_alone(first.q_norm, first.k_norm)
        if has_the_fault:
            _let_norms_span_ranks(first.q_norm.__class__)
            for layer in layers:
                layer.q_norm.over_all_ranks = _fused_norm(layer.q_norm)

        span = self._span(layers)
        if span is None:
            logger.warning("hpu_tp could not check the q/k norm, because %s.", self._why_unchecked)
            if not has_the_fault:
                raise DeclinedError(self._why_unchecked)
        elif span != "all ranks":
            raise WrongAnswersError(
                f"{type(first).__name__} does not normalise q and k over all heads, as MiniMax-M2 must, and hpu_tp "
                "cannot correct this version of it: undo any edit to its forward, or use --tensor-parallel-size 1"
            )

    def _span(self, layers: list[Any]) -> attention_probe.Span | None:
        """None if a probe cannot tell."""
        try:
            attention.require_known_build(layers)
            with probing.forward_context(self.vllm_config, tokens=32):
                span = attention_probe.span_of_norm(layers[0])
                if span == "unknown":  # A model that reads the projection's weights itself needs the real one.
                    span = attention_probe.span_of_norm(layers[0], real_step="qkv_proj")
        except DeclinedError as error:
            self._why_unchecked = str(error)
            return None
        return span

    def describe(self) -> str:
        return "It corrects the stock model, which normalises each rank's heads alone."


def _normalises_own_heads_alone(q_norm: Any, k_norm: Any) -> bool:
    group = probing.tensor_parallel_group()

    def observe() -> bool:
        norms = (q_norm, k_norm)
        rank = group.rank_in_group
        sizes = torch.logspace(-3, 3, 16)[:, None] * (rank + 1)
        inputs = [(probing.noise(16, len(norm.weight)) * sizes).to(norm.weight.dtype) for norm in norms]
        with torch.inference_mode(), probing.plain_collectives():
            results = q_norm.forward_qk(*norms, *(x.to(q_norm.weight.device) for x in inputs))
            return all(
                attention_probe.is_normalised(
                    result, x, attention_probe.mean_square(x), norm.weight, q_norm.variance_epsilon
                )
                for result, x, norm in zip(results, inputs, norms, strict=True)
            )

    try:
        return all(probing.on_each_rank(observe, group))
    except DeclinedError:
        return False


def _fused_norm(q_norm: Any) -> QkNorm:
    """To sum the mean squares, each rank's channels may count as one head."""
    size = q_norm.tp_world
    rank = probing.tensor_parallel_group().rank_in_group
    heads = {"q_heads": size, "kv_heads": size, "head_dim": len(q_norm.weight)}
    return QkNorm(strategy="fused", rank=rank, size=size, eps=q_norm.variance_epsilon, **heads)


@functools.cache
def _let_norms_span_ranks(norm_class: Any) -> None:
    stock = norm_class.forward_qk
    all_reduce = find("vllm.distributed", "tensor_model_parallel_all_reduce")

    def forward_qk(q_norm: Any, k_norm: Any, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        norm = getattr(q_norm, "over_all_ranks", None)
        if norm is None:
            return stock(q_norm, k_norm, q, k)
        return norm.from_shards(q, k, q_norm.weight, k_norm.weight, all_reduce)

    norm_class.forward_qk = staticmethod(forward_qk)
