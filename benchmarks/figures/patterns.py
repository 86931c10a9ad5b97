"""Mixtral, Qwen3-MoE and Llama in outline: the collectives that vLLM issues for them on Gaudi, on the same operands.

In the fork's model files all three reduce the embedding, masked in place, then `o_proj` and the feed-forward block of
each layer, and gather the logits. They differ as `Pattern` says. Attention is left out, since it is local to a rank.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hpu_tp import bridge
from hpu_tp.models.qk_factor import Peers

_HIDDEN, _HEAD, _VOCABULARY, _EXPERTS = 32, 8, 64, 4


class Pattern(NamedTuple):
    layers: int
    experts: bool = False
    """The operand is then a view of the fused op's result, and the sum is viewed again."""
    head_norm: bool = False
    """Unlike MiniMax-M2's q/k norm, it spans one head, and needs no collective."""
    opening_mark: bool = False
    """The model's own mark_step before its first layer."""


PATTERNS = {
    "Mixtral": Pattern(32, experts=True),
    "Qwen3-MoE": Pattern(48, experts=True, head_norm=True),
    "Llama": Pattern(32, opening_mark=True),
}


def _normed(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class PatternModel(nn.Module):
    """All layers share their weights. `forward` is what a graph captures, and `logits` stays outside."""

    def __init__(self, pattern: Pattern, comm: Peers, fp8_operands: bool, device: str) -> None:
        super().__init__()
        self.pattern, self.comm, self.fp8_operands = pattern, comm, fp8_operands
        generator = torch.Generator().manual_seed(comm.rank)
        rows = (_VOCABULARY, _HIDDEN, _HIDDEN, _HIDDEN, _HIDDEN, _EXPERTS)
        self.embedding, self.qkv, self.o, self.up, self.down, self.router = (
            (torch.randn(count, _HIDDEN, generator=generator) / _HIDDEN).to(device) for count in rows
        )

    def forward(self, tokens: Tensor) -> Tensor:
        foreign = tokens // _VOCABULARY != self.comm.rank
        hidden = functional.embedding(tokens % _VOCABULARY, self.embedding)
        hidden = self.comm.all_reduce_donated(hidden.masked_fill_(foreign.unsqueeze(-1), 0))
        residual = torch.zeros_like(hidden)
        if self.pattern.opening_mark:
            bridge.mark_step()
        for _ in range(self.pattern.layers):
            residual = residual + hidden
            residual = residual + self._attention(_normed(residual))
            hidden = (self._experts if self.pattern.experts else self._mlp)(_normed(residual))
            bridge.mark_step()
        return _normed(residual + hidden).sum(1)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.comm.all_gather(functional.linear(hidden, self.embedding), dim=-1)

    def _attention(self, hidden: Tensor) -> Tensor:
        heads = self._linear(hidden, self.qkv)
        if self.pattern.head_norm:
            heads = _normed(heads.view(*hidden.shape[:-1], -1, _HEAD)).view(hidden.shape)
        return self.comm.all_reduce_donated(self._linear(heads, self.o))

    def _mlp(self, hidden: Tensor) -> Tensor:
        return self.comm.all_reduce_donated(self._linear(functional.silu(self._linear(hidden, self.up)), self.down))

    def _experts(self, hidden: Tensor) -> Tensor:
        tokens = hidden.view(-1, _HIDDEN)
        share = functional.linear(tokens, self.router).softmax(-1).amax(-1, keepdim=True)
        mixed = functional.linear(functional.silu(functional.linear(tokens, self.up)) * share, self.down)
        return self.comm.all_reduce_donated(mixed.view(tokens.shape)).view(hidden.shape)

    def _linear(self, x: Tensor, weight: Tensor) -> Tensor:
        if self.fp8_operands:
            return functional.linear(x.view(-1, _HIDDEN), weight).view(x.shape)
        return functional.linear(x, weight)
