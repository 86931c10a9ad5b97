"""The built-in MiniMax-M2 as `demo`, `bench` and `verify` load it, and the ways to run it that they compare."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

import msgspec
import psutil
import torch
import torch.distributed as dist
from msgspec import Struct

from hpu_tp.checks.reference import RandomCheckpoint, load_transformers
from hpu_tp.collectives.communicator import Communicator
from hpu_tp.collectives.stock import Stock
from hpu_tp.errors import InputError
from hpu_tp.models.checkpoint import Checkpoint
from hpu_tp.models.minimax_m2 import ModelOptions
from hpu_tp.models.qk_factor import Peers
from hpu_tp.models.shard import Shard
from hpu_tp.settings import QkNorm, Settings
from hpu_tp.tracing.groups import Call, intercept_collectives


class BuiltIn(Struct, frozen=True):
    """Without `folder`, the weights are random."""

    folder: str | None
    layers: int
    dtype: str = "float32"
    expert_parallel: bool = False

    @classmethod
    def chosen(cls, folder: Path | None, layers: int | None, tp_sizes: Iterable[int], **fields: Any) -> "BuiltIn":
        """From a command's options. It refuses a broken checkpoint, and a TP size that does not fit."""
        config = (Checkpoint(folder, layers=layers) if folder else RandomCheckpoint()).config
        model = cls(str(folder) if folder else None, layers or config.num_hidden_layers, **fields)
        for size in tp_sizes:
            config.check_layout(size, expert_parallel=model.expert_parallel)
        return model

    @property
    def name(self) -> str:
        return f"MiniMax-M2 ({self.folder or 'narrow, random weights'}), {self.layers} layers"

    def checkpoint(self) -> Checkpoint:
        if self.folder:
            return Checkpoint(self.folder, layers=self.layers)
        return RandomCheckpoint(num_hidden_layers=self.layers)

    def shard(self, device: str = "hpu", *, full_qk: bool = True) -> Shard:
        """This rank's share of the weights."""
        rank, size, dtype = dist.get_rank(), dist.get_world_size(), getattr(torch, self.dtype)
        checkpoint, whole = self.checkpoint(), self.expert_parallel
        return Shard(checkpoint, rank, size, device=device, dtype=dtype, expert_parallel=whole, full_qk=full_qk)

    def check_host(self, *, ranks_on_host: bool, use_reference: bool) -> None:
        """Refuses a host that lacks the memory, or the transformers for a reference."""
        on_ranks = getattr(torch, self.dtype).itemsize if ranks_on_host else 0
        # transformers holds the experts twice while it stacks them. It runs after the ranks have ended.
        in_reference = 2 * torch.float32.itemsize if use_reference else 0
        needed, free = self.checkpoint().parameters * max(on_ranks, in_reference), psutil.virtual_memory().available
        if needed > free:
            remedy = "run fewer --layers" + (", or pass --no-reference" if use_reference else "")
            raise InputError(
                f"this needs about {needed / 2**30:.1f} GiB of host memory, and {free / 2**30:.1f} is free: {remedy}"
            )
        if use_reference:
            load_transformers()


class Variant(Struct, frozen=True):
    calls: Literal["fork", "unguarded", "off", "safe", "auto"]
    qk_norm: QkNorm
    layer_marks: bool = True

    def collectives(self, settings: Settings, group: dist.ProcessGroup | None = None) -> Peers:
        if self.calls == "fork" or self.calls == "unguarded":
            return Stock(group, mark=self.calls == "fork")
        plan = settings.plan if self.calls == "auto" else None
        return Communicator(group, msgspec.structs.replace(settings, mode=self.calls, qk_norm=self.qk_norm, plan=plan))

    def options(self, settings: Settings, **others: Any) -> ModelOptions:
        tokens = settings.qk_norm_tokens
        return ModelOptions(qk_norm=self.qk_norm, qk_norm_tokens=tokens, layer_marks=self.layer_marks, **others)


FORK, UNGUARDED, SAFE_FUSED, AUTO_ADAPTIVE = "fork", "unguarded", "safe_fused", "auto_adaptive"
VARIANTS = {
    FORK: Variant("fork", "split"),
    "fork_no_layer_marks": Variant("fork", "split", layer_marks=False),
    "fork_fused": Variant("fork", "fused"),
    UNGUARDED: Variant("unguarded", "replicated"),  # vllm-fork PR 2228.
    SAFE_FUSED: Variant("safe", "fused"),
    "safe_adaptive": Variant("safe", "adaptive"),
    AUTO_ADAPTIVE: Variant("auto", "adaptive"),
}


def collectives_of(action: Callable[[], object]) -> int:
    """How many collectives reach a process group while `action` runs."""
    count = 0

    def counting(_call: Call, issue: Callable[[], Any]) -> Any:
        nonlocal count
        count += 1
        return issue()

    with intercept_collectives(counting):
        action()
    return count
