"""MiniMax-M2 with data-parallel attention and expert-parallel MoE."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from hpu_tp.collectives import transport
from hpu_tp.collectives.communicator import Communicator
from hpu_tp.errors import InputError
from hpu_tp.models.expert_parallel import DISPATCHES
from hpu_tp.models.minimax_m2 import ModelOptions
from hpu_tp.models.runner import Runner, load_shard, options_of
from hpu_tp.models.shard import Shard
from hpu_tp.settings import Settings


class Grid(NamedTuple):
    """This rank's two groups, which cross: its replica's TP group, and its counterparts in the other replicas."""

    tp: Communicator
    replicas: Communicator

    @classmethod
    def of_world(cls, tp_size: int = 1, settings: Settings | None = None) -> "Grid":
        """Neighbouring ranks form a replica. Call it on all ranks."""
        size = transport.resolve(None).size()
        if tp_size < 1 or size % tp_size:
            raise InputError(f"{size} ranks cannot form replicas of {tp_size}: use a TP size that divides {size}")
        ranks = torch.arange(size).view(-1, tp_size)
        tp, replicas = (dist.new_subgroups_by_enumeration(rows.tolist())[0] for rows in (ranks, ranks.T))
        return cls(Communicator(tp, settings), Communicator(replicas, settings))


class DataParallelRunner(Runner):
    """Each replica attends to its share of the batch and caches only that. As with a Runner, every rank makes the
    same calls and gets the same answers, so the replicas pad to one shape without asking each other."""

    def __init__(
        self,
        shard: Shard,
        grid: Grid,
        options: ModelOptions | None = None,
        *,
        dispatch: str = "all_gather",
        graphs: bool | None = None,
    ) -> None:
        if dispatch not in DISPATCHES:
            raise InputError(f"{dispatch!r} is not a way to dispatch: use one of {', '.join(DISPATCHES)}")
        self.replicas = grid.replicas
        if (shard.replica, shard.replicas) != (self.replicas.rank, self.replicas.size):
            raise InputError(
                f"the shard is for replica {shard.replica} of {shard.replicas}, but this is replica "
                f"{self.replicas.rank} of {self.replicas.size}: load it with the grid's"
            )
        options = options or options_of(grid.tp)
        own_options = dataclasses.replace(options, max_batch=self._rows_each(options.max_batch))
        super().__init__(shard, grid.tp, own_options, graphs=graphs)
        self.options = options
        for layer, weights in zip(self.model.layers, shard.layers, strict=True):
            layer.moe = DISPATCHES[dispatch](weights.moe, shard, *grid)

    @classmethod
    def load(  # type: ignore[override]
        cls,
        folder: str | Path,
        grid: Grid,
        options: ModelOptions | None = None,
        *,
        dispatch: str = "all_gather",
        device: str | None = None,
        dtype: torch.dtype = torch.float32,
        expert_parallel: bool = False,
        graphs: bool | None = None,
    ) -> "DataParallelRunner":
        """`expert_parallel` shares a replica's experts out between its TP ranks too, instead of slicing each."""
        place = {"replica": grid.replicas.rank, "replicas": grid.replicas.size}
        shard = load_shard(folder, grid.tp, options, device, dtype=dtype, expert_parallel=expert_parallel, **place)
        return cls(shard, grid, options, dispatch=dispatch, graphs=graphs)

    def _replica_count(self) -> int:
        return self.replicas.size

    def _rows_each(self, batch: int) -> int:
        return -(-batch // self.replicas.size)

    def _logits(self, tokens: Tensor, starts: list[int], lengths: list[int]) -> Tensor:
        """A replica that is short of sequences runs dummies, since the others need its experts."""
        each = self._rows_each(len(tokens))
        dummies = each * self.replicas.size - len(tokens)
        own = slice(self.replicas.rank * each, (self.replicas.rank + 1) * each)
        tokens = functional.pad(tokens, (0, 0, 0, dummies))
        logits = super()._logits(tokens[own], (starts + [0] * dummies)[own], (lengths + [1] * dummies)[own])
        return self.replicas.all_gather(logits, dim=0)
