"""MoE layers whose experts are shared out between data-parallel replicas, each of which has tokens of its own.

`replicas` joins the ranks that hold the same TP shard, one from each replica. All replicas have equally many tokens.
"""

import torch
from torch import Tensor
from torch.nn import functional

from hpu_tp.collectives.communicator import Communicator
from hpu_tp.models.minimax_m2 import Moe
from hpu_tp.models.shard import MoeWeights, Shard


class GatheringMoe(Moe):
    """As vLLM does on Gaudi: every replica gathers all tokens with their routing, and the sum is scattered back."""

    def __init__(self, weights: MoeWeights, shard: Shard, tp: Communicator, replicas: Communicator) -> None:
        super().__init__(weights, shard, tp)
        self.tp = tp.activations
        self.replicas = replicas.activations

    def forward(self, hidden: Tensor) -> Tensor:
        own = hidden.view(-1, hidden.shape[-1])
        with self.replicas.gathered([own, *self.choose(own)]) as (tokens, chosen, shares):
            partial = self.replicas.reduce_scatter(self.experts(tokens, self.spread(chosen, shares)))
        return self.tp.all_reduce_donated(partial).view(hidden.shape)


class ExchangingMoe(Moe):
    """As DeepSpeed does: each TP rank exchanges only its slice of the tokens, and its TP group gathers what arrived.

    No token is dropped and no shape depends on the routing, so each replica is sent every token.
    """

    def __init__(self, weights: MoeWeights, shard: Shard, tp: Communicator, replicas: Communicator) -> None:
        super().__init__(weights, shard, tp)
        self.tp = tp
        self.replicas = replicas.activations
        spans = [shard.experts_of_replica(replica) for replica in range(shard.replicas)]
        width = max(span.stop - span.start for span in spans)
        # A replica gets the routing for its own experts. One with fewer than the rest ignores its last column.
        columns = [min(span.start + offset, span.stop - 1) for span in spans for offset in range(width)]
        self.columns = torch.tensor(columns).to(shard.device)
        first = spans[shard.replica].start
        self.local_experts = slice(shard.experts.start - first, shard.experts.stop - first)

    def forward(self, hidden: Tensor) -> Tensor:
        own = hidden.view(-1, hidden.shape[-1])
        count, channels = own.shape
        arrived = self.replicas.all_to_all_then_all_gather(self._parcels(self._slice_of(own)), self.tp, dim=1)
        rows = arrived.flatten(0, 1)
        partial = self.experts(rows[:, :channels], rows[:, channels:]).view(self.replicas.size, -1, channels)
        returned = self.replicas.all_to_all(self.tp.activations.reduce_scatter(partial, dim=1))
        return self.tp.activations.all_gather(returned.sum(0), dim=0)[:count].view(hidden.shape)

    def _slice_of(self, tokens: Tensor) -> Tensor:
        if missing := -len(tokens) % self.tp.size:
            tokens = functional.pad(tokens, (0, 0, 0, missing))
        return tokens.view(self.tp.size, -1, tokens.shape[-1])[self.tp.rank]

    def _parcels(self, tokens: Tensor) -> Tensor:
        """[replica, token, the token's channels and then its weights for that replica's experts]"""
        routing = self.spread(*self.choose(tokens)).index_select(1, self.columns)
        by_replica = routing.view(len(tokens), self.replicas.size, -1).transpose(0, 1)
        return torch.cat([tokens.expand(self.replicas.size, -1, -1), by_replica], dim=-1)


DISPATCHES: dict[str, type[GatheringMoe | ExchangingMoe]] = {"all_gather": GatheringMoe, "all_to_all": ExchangingMoe}
