"""A tensor-parallel MiniMax-M2 with static shapes.

Its collectives get the same kinds of operand as in vLLM on Gaudi, which makes the stock sequence a fair baseline:
the embedding is masked in place, the MoE output is a view, a layer leaves its residual sum to the next one, and a
mark_step follows each layer.
"""

import dataclasses
import logging
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hpu_tp import bridge
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.models.qk_factor import Peers
from hpu_tp.models.qk_norm import AllReduce
from hpu_tp.models.shard import AttentionWeights, LayerWeights, MoeWeights, Shard
from hpu_tp.settings import Settings

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """`max_batch` and `max_length` size the KV cache. `layer_marks` is vLLM's mark_step after each layer.

    `fp8_operands` ends each linear in a view, as vLLM's block-FP8 linears do. The arithmetic stays the same.
    """

    qk_norm: str = Settings().qk_norm
    qk_norm_tokens: int = Settings().qk_norm_tokens
    max_batch: int = 8
    max_length: int = 64
    layer_marks: bool = True
    fp8_operands: bool = False


class Placement(NamedTuple):
    """Where a step's tokens stand in their sequences, in the forms that every layer needs."""

    cos: Tensor
    sin: Tensor
    cache_slots: Tensor
    attention_bias: Tensor


def _consuming_sum(comm: Peers) -> AllReduce:
    """The model gives its operands up, which spares a Communicator the copy."""
    return getattr(comm, "all_reduce_donated", comm.all_reduce)


def _reduce(comm: Peers, partial: Tensor) -> Tensor:
    """For activations, which HPU_TP_WIRE may narrow. The stock calls have no such choice."""
    return _consuming_sum(getattr(comm, "activations", comm))(partial) if comm.size > 1 else partial


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(dim=-1, keepdim=True) + eps)).to(x.dtype) * weight


class Attention(nn.Module):
    def __init__(self, weights: AttentionWeights, shard: Shard, comm: Peers, options: ModelOptions) -> None:
        super().__init__()
        self.weights = weights
        self.comm = comm
        self.options = options
        self.norm = shard.qk_norm(options.qk_norm, options.qk_norm_tokens)
        self.head_dim = shard.config.head_dim
        self.kv_heads = len(weights.v) // self.head_dim
        shape = (options.max_batch * options.max_length, self.kv_heads, self.head_dim)
        self.keys, self.values = (torch.zeros(shape, dtype=shard.dtype).to(shard.device) for _ in range(2))

    def forward(self, hidden: Tensor, placement: Placement) -> Tensor:
        batch, length, _ = hidden.shape
        q, k = (self._rotate(x.view(batch * length, -1, self.head_dim), placement) for x in self._normed_qk(hidden))
        self.keys.index_copy_(0, placement.cache_slots, k)
        self.values.index_copy_(0, placement.cache_slots, self._linear(hidden, self.weights.v).view(k.shape))

        # [batch, KV head, query head of its group, token, channel]
        q = q.view(batch, length, self.kv_heads, -1, self.head_dim).permute(0, 2, 3, 1, 4)
        scores = torch.matmul(q, self._context(self.keys, batch).transpose(-1, -2)) * self.head_dim**-0.5
        shares = torch.softmax(scores.float() + placement.attention_bias, dim=-1).to(q.dtype)
        mixed = torch.matmul(shares, self._context(self.values, batch))
        mixed = mixed.permute(0, 3, 1, 2, 4).reshape(batch, length, -1)
        return _reduce(self.comm, self._linear(mixed, self.weights.o))

    def _normed_qk(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        weights = self.weights
        norm = self.norm
        q = self._linear(hidden, weights.q)
        k = self._linear(hidden, weights.k)
        if weights.qk_factor is not None and norm.replicates(hidden):
            return norm.from_factor(q, k, weights.q_norm, weights.k_norm, weights.qk_factor(hidden))
        return norm.from_shards(q, k, weights.q_norm, weights.k_norm, _consuming_sum(self.comm))

    def _linear(self, x: Tensor, weight: Tensor) -> Tensor:
        if self.options.fp8_operands:
            return functional.linear(x.view(-1, x.shape[-1]), weight).view(*x.shape[:-1], -1)
        return functional.linear(x, weight)

    def _context(self, cache: Tensor, batch: int) -> Tensor:
        rows = cache.view(self.options.max_batch, -1, self.kv_heads, 1, self.head_dim)[:batch]
        return rows.permute(0, 2, 3, 1, 4)

    @staticmethod
    def _rotate(x: Tensor, placement: Placement) -> Tensor:
        cos = placement.cos
        sin = placement.sin
        half = placement.cos.shape[-1]
        first = x[..., :half]
        second = x[..., half : 2 * half]
        rest = x[..., 2 * half :]
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


class Moe(nn.Module):
    """Every local expert sees every token, weighted by zero unless routed there, so no shape depends on the data."""

    def __init__(self, weights: MoeWeights, shard: Shard, comm: Peers) -> None:
        super().__init__()
        self.weights = weights
        self.comm = comm
        self.local_experts = shard.experts
        self.top_k = shard.config.num_experts_per_tok

    def forward(self, hidden: Tensor) -> Tensor:
        tokens = hidden.view(-1, hidden.shape[-1])
        return _reduce(self.comm, self.experts(tokens, self.spread(*self.choose(tokens)))).view(hidden.shape)

    def choose(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights. The bias affects only which are chosen."""
        scores = torch.sigmoid(functional.linear(tokens.float(), self.weights.router))
        chosen = torch.topk(scores + self.weights.router_bias, self.top_k, dim=-1).indices
        shares = scores.gather(1, chosen)
        return chosen, (shares / shares.sum(dim=-1, keepdim=True)).to(tokens.dtype)

    def spread(self, chosen: Tensor, shares: Tensor) -> Tensor:
        """Each token's weight for each of the model's experts."""
        return shares.new_zeros(len(shares), len(self.weights.router)).scatter(1, chosen, shares)

    def experts(self, tokens: Tensor, routing: Tensor) -> Tensor:
        """This rank's part of the sum."""
        shares = routing[:, self.local_experts].unsqueeze(-1)
        gate = functional.linear(tokens, self.weights.gate)
        up = functional.linear(tokens, self.weights.up)
        inner = (functional.silu(gate) * up).view(*shares.shape[:2], -1) * shares
        # vLLM's fused MoE returns a view of its result, and that is what the all-reduce gets.
        return functional.linear(inner.view(len(tokens), -1), self.weights.down).view(-1, tokens.shape[-1])


class DecoderLayer(nn.Module):
    def __init__(self, weights: LayerWeights, shard: Shard, comm: Peers, options: ModelOptions) -> None:
        super().__init__()
        self.weights = weights
        self.eps = shard.config.rms_norm_eps
        self.attention = Attention(weights.attention, shard, comm, options)
        self.moe = Moe(weights.moe, shard, comm)

    def forward(self, hidden: Tensor, residual: Tensor, placement: Placement) -> tuple[Tensor, Tensor]:
        residual = residual + hidden
        residual = residual + self.attention(_rms_norm(residual, self.weights.attention_norm, self.eps), placement)
        return self.moe(_rms_norm(residual, self.weights.moe_norm, self.eps)), residual


class MiniMaxM2(nn.Module):
    """`forward` is the part that a graph captures. As in vLLM, `logits` stays outside it."""

    def __init__(self, shard: Shard, comm: Peers, options: ModelOptions) -> None:
        super().__init__()
        if (shard.rank, shard.size) != (comm.rank, comm.size):
            raise InputError(
                f"the shard is for rank {shard.rank} of {shard.size}, but this is rank {comm.rank} of {comm.size}: "
                "load it with the communicator's rank and size"
            )
        if options.qk_norm == "adaptive" and shard.size > 1 and not shard.full_qk:
            _log.warning("The q/k norm is fused, not adaptive, because the shard was loaded without full_qk=True")
            options = dataclasses.replace(options, qk_norm="fused")
        if shard.qk_norm(options.qk_norm).needs_full_projections and (misfit := shard.fill_qk_factors(comm)):
            if options.qk_norm == "replicated":
                raise HpuTpError(f"the replicated norm cannot apply, because {misfit}: use adaptive or fused")
            _log.warning("The q/k norm is fused, not adaptive, because %s", misfit)
            options = dataclasses.replace(options, qk_norm="fused")
        self.shard = shard
        self.comm = comm
        self.options = options
        self.layers = nn.ModuleList(DecoderLayer(weights, shard, comm, options) for weights in shard.layers)

        channels = shard.config.rotary_channels
        frequencies = 1.0 / shard.config.rotary_base ** (torch.arange(0, channels, 2).float() / channels)
        angles = torch.outer(torch.arange(options.max_length).float(), frequencies).unsqueeze(1)
        self.cos, self.sin = (table.to(shard.dtype).to(shard.device) for table in (angles.cos(), angles.sin()))
        self.context_positions = torch.arange(options.max_length).to(shard.device)

    def forward(self, tokens: Tensor, positions: Tensor, cache_slots: Tensor, selected: Tensor) -> Tensor:
        """The final hidden states of the `selected` tokens.

        `tokens` is [batch, length]; `positions` and `cache_slots` have one entry for each token, flattened.
        """
        hidden = self._embed(tokens)
        residual = torch.zeros_like(hidden)
        placement = self._place(positions, cache_slots, len(tokens))
        for layer in self.layers:
            hidden, residual = layer(hidden, residual, placement)
            if self.options.layer_marks:
                bridge.mark_step()
        hidden = _rms_norm(residual + hidden, self.shard.final_norm, self.shard.config.rms_norm_eps)
        return hidden.view(-1, hidden.shape[-1]).index_select(0, selected)

    def logits(self, hidden: Tensor) -> Tensor:
        """Includes the columns that pad the vocabulary."""
        logits = functional.linear(hidden, self.shard.lm_head)
        return self.comm.all_gather(logits, dim=-1) if self.comm.size > 1 else logits

    def _embed(self, tokens: Tensor) -> Tensor:
        if self.comm.size == 1:
            return functional.embedding(tokens, self.shard.embedding)
        vocab = self.shard.vocab
        foreign = (tokens < vocab.start) | (tokens >= vocab.stop)
        partial = functional.embedding((tokens - vocab.start).masked_fill(foreign, 0), self.shard.embedding)
        partial.masked_fill_(foreign.unsqueeze(-1), 0)
        return _reduce(self.comm, partial)

    def _place(self, positions: Tensor, cache_slots: Tensor, batch: int) -> Placement:
        unseen = self.context_positions > positions.view(batch, 1, 1, -1, 1)
        bias = unseen.float() * torch.finfo(torch.float32).min
        return Placement(self.cos.index_select(0, positions), self.sin.index_select(0, positions), cache_slots, bias)
