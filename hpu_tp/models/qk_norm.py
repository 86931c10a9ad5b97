"""Tensor-parallel forms of an RMS norm that spans all heads of q and of k, as MiniMax-M2's does.

A rank holds only some heads, so it needs the other ranks' mean squares:

    split       one all-reduce for q and one for k
    fused       one all-reduce for both
    replicated  none: every rank finds them from its input, with the layer's QkFactor
    adaptive    replicated up to a number of tokens, fused above it

The caller owns the projections and the weights, so any model can use these:

    q, k = q_proj(hidden), k_proj(hidden)
    if norm.replicates(hidden):
        q, k = norm.from_factor(q, k, q_weight, k_weight, factor(hidden))
    else:
        q, k = norm.from_shards(q, k, q_weight, k_weight, all_reduce)

A model that projects all heads on every rank needs no factor, and calls `from_full`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import get_args

import torch
from torch import Tensor

from hpu_tp import settings
from hpu_tp.errors import InputError

STRATEGIES = get_args(settings.QkNorm)
REPLICATING = ("replicated", "adaptive")

AllReduce = Callable[[Tensor], Tensor]
"""Returns the sum over the ranks. It may overwrite its argument."""


def check_heads(q_heads: int, kv_heads: int, size: int) -> None:
    """Refuses a number of ranks that the heads cannot be shared between."""

    def fits(ranks: int) -> bool:
        return ranks > 0 and q_heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0)

    if not fits(size):
        valid = ", ".join(str(ranks) for ranks in range(1, q_heads + 1) if fits(ranks))
        raise InputError(
            f"TP size {size} does not divide the model's {q_heads} query heads and {kv_heads} KV heads: "
            f"use one of {valid}"
        )


def head_channels(heads: int, head_dim: int, rank: int, size: int) -> slice:
    """The channels of a rank's heads. With more ranks than heads, neighbouring ranks share one head."""
    first = rank * heads // size
    return slice(first * head_dim, (first + max(1, heads // size)) * head_dim)


@dataclass(frozen=True, kw_only=True)
class QkNorm:
    """One rank's strategy. It holds no tensors and no state, so all layers can share it.

    Activations are [..., channels]. Norm weights are always this rank's shard: `weight[norm.q_channels]` and
    `weight[norm.k_channels]`. The `from_` methods return this rank's heads of q and k, normalised.
    """

    strategy: str
    q_heads: int
    kv_heads: int
    head_dim: int
    rank: int
    size: int
    eps: float = 1e-6
    max_replicated_tokens: int = settings.Settings().qk_norm_tokens

    def __post_init__(self) -> None:
        if self.strategy not in STRATEGIES:
            raise InputError(f"{self.strategy!r} is not a q/k norm strategy: use one of {', '.join(STRATEGIES)}")
        check_heads(self.q_heads, self.kv_heads, self.size)

    @property
    def q_channels(self) -> slice:
        return head_channels(self.q_heads, self.head_dim, self.rank, self.size)

    @property
    def k_channels(self) -> slice:
        return head_channels(self.kv_heads, self.head_dim, self.rank, self.size)

    @property
    def own_widths(self) -> list[int]:
        """How many channels of q and of k this rank holds."""
        return [channels.stop - channels.start for channels in (self.q_channels, self.k_channels)]

    @property
    def needs_full_projections(self) -> bool:
        """Whether each rank must know the whole of q_proj and k_proj, as their factor or as they are."""
        return self.size > 1 and self.strategy in REPLICATING

    def replicates(self, hidden: Tensor) -> bool:
        """Whether this input goes without a collective. Only its shape counts, so all ranks agree."""
        if not self.needs_full_projections:
            return False
        return self.strategy == "replicated" or hidden.numel() // hidden.shape[-1] <= self.max_replicated_tokens

    def from_full(self, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor) -> tuple[Tensor, Tensor]:
        """Takes q and k with all their heads."""
        own = q[..., self.q_channels], k[..., self.k_channels]
        return self.from_factor(*own, q_weight, k_weight, (_mean_square(q), _mean_square(k)))

    def from_factor(
        self, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, mean_squares: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Takes this rank's heads of q and k, and each token's mean squares over all heads."""
        of_q, of_k = (x.view(*q.shape[:-1], 1) for x in mean_squares)
        return self._scale(q, of_q, q_weight), self._scale(k, of_k, k_weight)

    def from_shards(
        self, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, all_reduce: AllReduce
    ) -> tuple[Tensor, Tensor]:
        """Takes this rank's heads of q and k."""
        if self.size == 1:
            return self.from_full(q, k, q_weight, k_weight)
        # A mean of means, not a sum of squares, stays right when each KV head lives on several ranks.
        if self.strategy == "split":
            q = self._scale(q, all_reduce(_mean_square(q)) / self.size, q_weight)
            return q, self._scale(k, all_reduce(_mean_square(k)) / self.size, k_weight)
        both = all_reduce(torch.cat([_mean_square(q), _mean_square(k)], dim=-1)) / self.size
        return self._scale(q, both[..., :1], q_weight), self._scale(k, both[..., 1:], k_weight)

    def _scale(self, x: Tensor, mean_square: Tensor, weight: Tensor) -> Tensor:
        return (x.float() * torch.rsqrt(mean_square + self.eps) * weight).to(x.dtype)


def _mean_square(x: Tensor) -> Tensor:
    return x.float().pow(2).mean(dim=-1, keepdim=True)
