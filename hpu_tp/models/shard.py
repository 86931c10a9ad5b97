"""One rank's share of MiniMax-M2's weights. Any number of runners can use the same one."""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from hpu_tp.collectives.stock import Stock
from hpu_tp.errors import InputError
from hpu_tp.models.checkpoint import ALL, Checkpoint
from hpu_tp.models.config import ModelConfig
from hpu_tp.models.qk_factor import Peers, Projection, QkFactor, fill
from hpu_tp.models.qk_norm import QkNorm

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AttentionWeights:
    """This rank's heads. With `full_qk` on several ranks, `qk_factor` stands for all heads of q and k."""

    q: Tensor
    k: Tensor
    v: Tensor
    o: Tensor
    q_norm: Tensor
    k_norm: Tensor
    qk_factor: QkFactor | None

    def project_qk(self, x: Tensor) -> Tensor:
        return torch.cat([linear(x, self.q), linear(x, self.k)], dim=-1)


@dataclass(frozen=True)
class MoeWeights:
    """The router is whole and in fp32. This rank's experts lie side by side along the inner dimension."""

    router: Tensor
    router_bias: Tensor
    gate: Tensor
    up: Tensor
    down: Tensor


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: Tensor
    attention: AttentionWeights
    moe_norm: Tensor
    moe: MoeWeights


class Shard:
    """Reads this rank's slices of a checkpoint onto a device.

    With `expert_parallel` a rank holds some experts whole, and otherwise a slice of every expert.
    With several data-parallel `replicas`, these ranks share only the experts of their own `replica`.
    `full_qk` makes room for the factors of all of q_proj and k_proj, which the replicated and adaptive norms need.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        rank: int = 0,
        size: int = 1,
        *,
        device: str | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
        expert_parallel: bool = False,
        full_qk: bool = False,
        replica: int = 0,
        replicas: int = 1,
    ) -> None:
        config = checkpoint.config
        config.check_layout(size, expert_parallel=expert_parallel, replicas=replicas)
        self.config: ModelConfig = config
        self.rank = rank
        self.size = size
        self.device = torch.device(device)
        self.dtype = dtype
        self.full_qk = full_qk
        self.replica = replica
        self.replicas = replicas
        experts = self.experts_of_replica(replica)
        channels = slice(0, config.intermediate_size)
        self.experts = _share(experts, rank, size) if expert_parallel else experts
        self._expert_channels = channels if expert_parallel else _share(channels, rank, size)
        # Gathered logits need equal shards, so the last ones are padded.
        rows = -(-config.vocab_size // size)
        self.vocab = slice(rank * rows, (rank + 1) * rows)

        self.embedding = self._vocab_rows(checkpoint, "model.embed_tokens.weight")
        self.lm_head = self.embedding if config.tie_word_embeddings else self._vocab_rows(checkpoint, "lm_head.weight")
        self.final_norm = self._place(checkpoint.read("model.norm.weight"))
        self.layers = [self._layer(checkpoint, layer) for layer in range(config.num_hidden_layers)]
        self._factors = [factor for layer in self.layers if (factor := layer.attention.qk_factor) is not None]
        self._factors_ready = False
        if self._factors:
            _log.info("The q/k factors take %.2f MiB more on rank %d", self.replicated_bytes / 2**20, rank)

    @property
    def replicated_bytes(self) -> int:
        """The memory that `full_qk` adds on this rank."""
        return sum(factor.nbytes for factor in self._factors)

    def fill_qk_factors(self, comm: Peers) -> str | None:
        """Call it on all ranks. Returns why the factors cannot be used, if they cannot."""
        if not self.full_qk:
            raise InputError("the replicated and adaptive norms need the q/k factors: load with full_qk=True")
        if self._factors_ready:
            return None
        projections = [Projection(layer.attention.project_qk) for layer in self.layers]
        # These collectives are no part of a step, so no plan should have to know them.
        plain = Stock(comm.group) if hasattr(comm, "group") else comm
        misfit = fill(self._factors, projections, self.qk_norm("replicated"), plain)
        self._factors_ready = misfit is None
        return misfit

    def qk_norm(self, strategy: str, max_replicated_tokens: int = 0) -> QkNorm:
        return QkNorm(
            strategy=strategy,
            q_heads=self.config.num_attention_heads,
            kv_heads=self.config.num_key_value_heads,
            head_dim=self.config.head_dim,
            rank=self.rank,
            size=self.size,
            eps=self.config.rms_norm_eps,
            max_replicated_tokens=max_replicated_tokens,
        )

    def experts_of_replica(self, replica: int) -> slice:
        return _share(slice(0, self.config.num_local_experts), replica, self.replicas)

    def _place(self, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        # Convert on the host, so that the device gets one dense copy and no pending work.
        return weight.to(dtype or self.dtype, copy=True, memory_format=torch.contiguous_format).to(self.device)

    def _vocab_rows(self, checkpoint: Checkpoint, name: str) -> Tensor:
        start, stop, _ = self.vocab.indices(self.config.vocab_size)
        held = checkpoint.read(name, slice(start, stop), ALL)
        return self._place(pad(held, (0, 0, 0, self.vocab.stop - self.vocab.start - len(held))))

    def _layer(self, checkpoint: Checkpoint, layer: int) -> LayerWeights:
        def read(name: str, *index: slice) -> Tensor:
            return self._place(checkpoint.read(f"model.layers.{layer}.{name}.weight", *index))

        heads = self.qk_norm("replicated" if self.full_qk else "fused")
        factor = QkFactor(heads, self.config.hidden_size, self.dtype) if heads.needs_full_projections else None
        q = heads.q_channels
        kv = heads.k_channels
        attention = AttentionWeights(
            q=read("self_attn.q_proj", q, ALL),
            k=read("self_attn.k_proj", kv, ALL),
            v=read("self_attn.v_proj", kv, ALL),
            o=read("self_attn.o_proj", ALL, q),
            q_norm=read("self_attn.q_norm", q),
            k_norm=read("self_attn.k_norm", kv),
            qk_factor=None if factor is None else factor.to(self.device),
        )
        moe = self._moe(checkpoint, layer)
        return LayerWeights(read("input_layernorm"), attention, read("post_attention_layernorm"), moe)

    def _moe(self, checkpoint: Checkpoint, layer: int) -> MoeWeights:
        prefix = checkpoint.moe_prefix(layer)
        experts = range(self.experts.start, self.experts.stop)
        gate, up, down = zip(*(checkpoint.read_expert(layer, e, self._expert_channels) for e in experts), strict=True)
        return MoeWeights(
            router=self._place(checkpoint.read(f"{prefix}.gate.weight"), torch.float32),
            router_bias=self._place(checkpoint.read(f"{prefix}.e_score_correction_bias"), torch.float32),
            gate=self._place(torch.cat(gate)),
            up=self._place(torch.cat(up)),
            down=self._place(torch.cat(down, dim=1)),
        )


def _share(whole: slice, part: int, parts: int) -> slice:
    count = whole.stop - whole.start
    return slice(whole.start + part * count // parts, whole.start + (part + 1) * count // parts)
