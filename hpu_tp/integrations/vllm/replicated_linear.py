"""One vLLM linear layer that projects all of q, all of k, and this rank's heads of v."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.linear import MergedColumnParallelLinear

from hpu_tp.errors import InputError
from hpu_tp.models.qk_norm import QkNorm

_SHARDS = ("q", "k", "v")


class ReplicatedQkLinear(MergedColumnParallelLinear):
    """Takes the place of a QKVParallelLinear, and loads from the same tensors.

    To vLLM it is an ordinary column-parallel layer whose q and k are TP times as wide. So vLLM creates, loads,
    post-processes and applies its weights and scales, in any version and with the platform's own kernels.
    """

    def __init__(self, hidden_size: int, norm: QkNorm, **options: Any) -> None:
        own_v = norm.k_channels.stop - norm.k_channels.start
        widths = [norm.q_heads * norm.head_dim, norm.kv_heads * norm.head_dim, own_v]
        super().__init__(hidden_size, [width * norm.size for width in widths], **options)
        self.qk_norm = norm

    def validate_shard_id(self, shard_id: Any) -> bool:
        return super().validate_shard_id(_SHARDS.index(shard_id) if shard_id in _SHARDS else shard_id)

    def weight_loader(self, param: Tensor, loaded_weight: Tensor, loaded_shard_id: str | None = None) -> None:
        super().weight_loader(param, *self._as_column_shard(param, loaded_weight, loaded_shard_id))

    def weight_loader_v2(self, param: Tensor, loaded_weight: Tensor, loaded_shard_id: str | None = None) -> None:
        super().weight_loader_v2(param, *self._as_column_shard(param, loaded_weight, loaded_shard_id))

    def _as_column_shard(self, param: Tensor, loaded: Tensor, shard: str | None) -> tuple[Tensor, int]:
        if shard not in _SHARDS:
            raise InputError(
                f"HPU_TP_QK_NORM={self.qk_norm.strategy} needs a checkpoint with separate q_proj, k_proj and v_proj: "
                "use HPU_TP_QK_NORM=fused"
            )
        dim = getattr(param, "output_dim", None)
        if dim is None:  # One scale for the whole tensor.
            return loaded, _SHARDS.index(shard)
        norm = self.qk_norm
        if shard == "v":
            loaded = self._own_heads(loaded, dim)
        # vLLM reads only this rank's part, so the other parts are never written and take no memory.
        shape = list(loaded.shape)
        shape[dim] *= norm.size
        widened = loaded.new_empty(shape)
        widened.narrow(dim, norm.rank * loaded.shape[dim], loaded.shape[dim]).copy_(loaded)
        return widened, _SHARDS.index(shard)

    def _own_heads(self, loaded: Tensor, dim: int) -> Tensor:
        """`loaded` has a row for each channel, or for each block of channels."""
        norm = self.qk_norm
        shares = min(norm.size, norm.kv_heads)
        rows, remainder = divmod(loaded.shape[dim], shares)
        if remainder:
            raise InputError(
                f"v_proj's {loaded.shape[dim]} scale blocks cannot be cut into {shares}: lower the TP size"
            )
        return loaded.narrow(dim, norm.rank * shares // norm.size * rows, rows)
