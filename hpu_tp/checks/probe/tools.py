"""What the probe's cases share: data, the right answers, graphs, and ways for ranks to meet without the device."""

import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hpu_tp import bridge
from hpu_tp.checks.probe.cases import RIGHT, Seen
from hpu_tp.collectives.communicator import Communicator
from hpu_tp.settings import Settings

SHAPE = (32, 128)
_meetings = itertools.count()


def values(rank: int, shape: tuple[int, ...] = SHAPE, dtype: torch.dtype = torch.float32, draw: int = 0) -> Tensor:
    """Small whole numbers that differ by position, rank and draw. Their sums are exact in any order."""
    generator = torch.Generator().manual_seed(1000 * draw + rank)
    return torch.randint(1, 8, shape, generator=generator).to(dtype)


def every_rank() -> list[Tensor]:
    return [values(rank) for rank in range(dist.get_world_size())]


def total() -> Tensor:
    return torch.stack(every_rank()).sum(0)


def own() -> Tensor:
    return values(dist.get_rank())


def pending(dtype: torch.dtype = torch.float32, of: Tensor | None = None) -> Tensor:
    """Those values, or else `own()`, as a result that has yet to be computed."""
    return (own() if of is None else of).neg().to("hpu").neg().to(dtype)


def gather_buffer() -> Tensor:
    return torch.empty(dist.get_world_size() * SHAPE[0], SHAPE[1], device="hpu")


def compare(found: list[Tensor], expected: list[Tensor], when: str = "") -> Seen:
    pairs = [(ours.cpu().float(), theirs.float()) for ours, theirs in zip(found, expected, strict=True)]
    wrong = sum(int((ours != theirs).sum()) if ours.shape == theirs.shape else theirs.numel() for ours, theirs in pairs)
    if not wrong:
        return Seen(RIGHT)
    count = sum(theirs.numel() for theirs in expected)
    return Seen("wrong", False, f"{wrong:,} of {count:,} values on rank {dist.get_rank()}{when}")


def unguarded(x: Tensor) -> Tensor:
    dist.all_reduce(x)
    return x


def guarded(x: Tensor) -> Tensor:
    bridge.mark_step()
    return unguarded(x)


def isolated(x: Tensor) -> Tensor:
    return communicator().all_reduce_donated(x)


@functools.cache
def communicator() -> Communicator:
    """Outside a step, `auto` isolates every operand."""
    return Communicator(None, Settings(mode="auto"))


def warm_up() -> None:
    """HCCL connects at the first collective, which must not count against a case's deadline."""
    communicator()
    guarded(own().to("hpu")).cpu()


def graphed(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """The first call captures an HPU graph, and later ones replay it."""
    module = torch.nn.Module()
    module.forward = function
    return bridge.wrap_in_hpu_graph(module, **options)


def meet_on_host() -> None:
    store, key = dist.distributed_c10d._get_default_store(), _new_key()
    store.set(f"{key}/{dist.get_rank()}", "")
    store.wait([f"{key}/{rank}" for rank in range(dist.get_world_size())])


class Signal:
    """From one rank's host to another's. Every rank makes each signal, in the same order."""

    def __init__(self) -> None:
        self._store, self._key = dist.distributed_c10d._get_default_store(), _new_key()

    def send(self) -> None:
        self._store.set(self._key, "")

    def arrives_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not (arrived := self._store.check([self._key])) and time.monotonic() < deadline:
            time.sleep(0.01)
        return arrived


def _new_key() -> str:
    return f"hpu_tp/probe/{next(_meetings)}"
