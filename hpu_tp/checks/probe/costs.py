"""Times launches, small all-reduces, copies and products.

Everything is a replayed graph, so no Python runs per launch: not ours, and not the hang recorder's. Each figure is a
difference between two graphs, which cancels the cost of calling a replay and of waiting for the device.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from hpu_tp import bridge
from hpu_tp.analysis.events import Stack
from hpu_tp.checks.probe import tools
from hpu_tp.checks.probe.cases import Experiment, Heading, Seen

_SMALL = (1, 3072)  # One token of MiniMax-M2.
_LINKS = 16
_HEAVY_LINKS = 4
_REPLAYS = 9
_COPY_ELEMENTS = [2**power for power in range(17, 28, 2)]
_MATRIX_SIDES = [2**power for power in range(6, 14)]
_TIMES_THE_OVERHEAD = 10

Link = Callable[[Tensor], Tensor]


def experiments(stack: Stack) -> Iterator[Experiment]:
    launch: Callable[[], Seen] = partial(_extra_microseconds, "launch_us", _then_break(_share), _share, _LINKS - 1)
    for name, run in [("launch", launch), ("device copy", _copy), ("bf16 matmul", _matmul)]:
        yield Heading("costs", name, "", must_hold=False), run
    all_reduce = partial(_extra_microseconds, "all_reduce_us", _reduce_unguarded, _share)
    its_break = partial(_extra_microseconds, "break_us", lambda x: tools.guarded(_share(x)), _reduce_unguarded)
    # A hang here is one of chained all-reduces without their breaks.
    yield Heading("costs", "small all_reduce with its launch", "", rules=("clean-operand",)), all_reduce
    yield Heading("costs", "break before a small all_reduce", "", rules=("clean-operand",)), its_break


def _seconds(link: Link, x: Tensor, links: int) -> float:
    """The median time to replay a chain of `links`."""

    def chain() -> Tensor:
        y = x
        for _ in range(links):
            y = link(y)
        return y

    replay, times = tools.graphed(chain), []
    for _ in range(_REPLAYS + 2):
        bridge.synchronize()
        start = time.perf_counter()
        replay()
        bridge.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])  # The capture and the first replay are slower.


def _then_break(link: Link) -> Link:
    def launched(x: Tensor) -> Tensor:
        y = link(x)
        bridge.mark_step()
        return y

    return launched


def _extra_microseconds(name: str, link: Link, baseline: Link, differing_links: int = _LINKS) -> Seen:
    x = tools.values(dist.get_rank(), _SMALL, torch.bfloat16).to("hpu")
    extra = (_seconds(link, x, _LINKS) - _seconds(baseline, x, _LINKS)) / differing_links
    return _figure(name, extra * 1e6, "us")


def _figure(name: str, value: float, unit: str) -> Seen:
    if value <= 0:
        return Seen("lost in noise", skipped=True)
    rounded = float(f"{value:.3g}")
    return Seen(f"{rounded:g} {unit}", figures={name: rounded})


def _share(x: Tensor) -> Tensor:
    return x * (1 / dist.get_world_size())


def _reduce_unguarded(x: Tensor) -> Tensor:
    return tools.unguarded(_share(x))


def _rate(link: Link, shapes: list[tuple[int, ...]], work: Callable[[tuple[int, ...]], int]) -> float:
    """Work per second, at the first of `shapes` that dwarfs the launches, or else the last."""

    def seconds(shape: tuple[int, ...]) -> float:
        x = torch.rand(shape, dtype=torch.bfloat16, device="hpu") * (2 / shape[0])
        return _seconds(_then_break(link), x, _HEAVY_LINKS)

    overhead = seconds((16,) * len(shapes[0]))
    for shape in shapes:
        if (taken := seconds(shape)) > _TIMES_THE_OVERHEAD * overhead:
            break
    return _HEAVY_LINKS * work(shape) / (taken - overhead) if taken > overhead else 0


def _copy() -> Seen:
    shapes: list[tuple[int, ...]] = [(count,) for count in _COPY_ELEMENTS]
    rate = _rate(tools.communicator().operands.isolated, shapes, lambda shape: shape[0] * torch.bfloat16.itemsize)
    return _figure("copy_gb_per_s", rate / 1e9, "GB/s")


def _matmul() -> Seen:
    rate = _rate(lambda x: x @ x, [(side, side) for side in _MATRIX_SIDES], lambda shape: 2 * shape[0] ** 3)
    return _figure("matmul_tflops", rate / 1e12, "TFLOP/s")
