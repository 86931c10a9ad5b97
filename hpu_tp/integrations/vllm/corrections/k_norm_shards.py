"""MiniMax-M2 cuts the weight of k's norm into one piece for each rank, which fails once ranks share a KV head."""

from typing import Any

import torch
from torch import Tensor, nn

from hpu_tp.integrations.vllm import attention
from hpu_tp.integrations.vllm.hook_points import DeclinedError
from hpu_tp.integrations.vllm.parts import Part


class KNormShards(Part):
    name = "k_norm_shards"
    corrects_stock = True
    adapts_drafts = True

    def before_weights(self) -> None:
        layers = attention.layers_with_wide_norm(self.model)
        attention.require_known_build(layers)
        miscut = [layer for layer in layers if len(layer.k_norm.weight) < layer.kv_size]
        if not miscut:
            raise DeclinedError("each rank has the weights of its own KV heads")
        for layer in miscut:
            _load_only(layer.k_norm, attention.norm_of(layer).k_channels)

    def describe(self) -> str:
        return "It corrects the stock model's k norm, which fails with more ranks than KV heads."


def _load_only(norm: Any, channels: slice) -> None:
    def load(param: Tensor, loaded_weight: Tensor) -> None:
        param.data.copy_(loaded_weight[channels])

    ones = torch.ones(channels.stop - channels.start, dtype=norm.weight.dtype, device=norm.weight.device)
    norm.weight = nn.Parameter(ones, requires_grad=False)
    norm.weight.weight_loader = load
