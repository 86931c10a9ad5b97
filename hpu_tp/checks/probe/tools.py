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
Reduce = Callable[[Tensor], Tensor]
Pattern = Callable[[Tensor, Reduce], list[Tensor]]
"""A program around one reduction. It runs on the CPU too, which gives the right answer."""

_meetings = itertools.count()


def values(rank: int, shape: tuple[int, ...] = SHAPE, dtype: torch.dtype = torch.float32, draw: int = 0) -> Tensor:
    """Small whole numbers that differ by position, rank and draw. Their sums are exact in any order."""
    generator = torch.Generator().manual_seed(1000 * draw + rank)
    return torch.randint(1, 8, shape, generator=generator).to(dtype)


def every_rank(dtype: torch.dtype = torch.float32) -> list[Tensor]:
    return [values(rank, dtype=dtype) for rank in range(dist.get_world_size())]


def total() -> Tensor:
    return torch.stack(every_rank()).sum(0)


def own() -> Tensor:
    return values(dist.get_rank())


def pending(dtype: torch.dtype = torch.float32) -> Tensor:
    """`own()`, as a result that has yet to be computed."""
    return own().neg().to("hpu").neg().to(dtype)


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


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function

    def forward(self, *args: Tensor) -> Any:
        return self._function(*args)


def graphed(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """The first call captures an HPU graph, and later ones replay it."""
    return bridge.wrap_in_hpu_graph(_Function(function), **options)


def run_pattern(
    pattern: Pattern,
    reduce: Reduce,
    shape: tuple[int, ...] = SHAPE,
    dtype: torch.dtype = torch.bfloat16,
    replays: bool = True,
) -> Seen:
    """Runs it plainly, and then as HPU graphs with and without their tensor cache, on new data each time."""

    def program(x: Tensor) -> list[Tensor]:
        return [result + 1 for result in pattern(x, reduce)]  # As in a model, later work reads the results.

    runs: list[tuple[str, Callable[[Tensor], list[Tensor]]]] = [("", program)] * 2
    if replays:
        for frees, suffix in ((False, ""), (True, " without the tensor cache")):
            graph = graphed(program, disable_tensor_cache=frees)
            runs += [(f", at capture{suffix}", graph), *[(f", under replay{suffix}", graph)] * 2]
    outcomes = []  # Every rank makes every run, whatever it has seen.
    for draw, (when, run) in enumerate(runs):
        inputs = [values(rank, shape, dtype, draw) for rank in range(dist.get_world_size())]
        expected = [result + 1 for result in _on_cpu(pattern, inputs)]
        outcomes.append(compare(run(inputs[dist.get_rank()].to("hpu")), expected, when))
    return min(outcomes, key=lambda seen: seen.ok)


def _on_cpu(pattern: Pattern, inputs: list[Tensor]) -> list[Tensor]:
    operands: list[Tensor] = []

    def note(x: Tensor) -> Tensor:
        operands.append(x.clone())
        return x

    for x in inputs:
        pattern(x.to(torch.float32, copy=True), note)
    return pattern(inputs[dist.get_rank()].to(torch.float32, copy=True), lambda _: torch.stack(operands).sum(0))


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
