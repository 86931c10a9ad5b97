"""Small programs, each of which hands a reduction one kind of operand."""

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from hpu_tp import bridge
from hpu_tp.checks.probe.cases import Seen
from hpu_tp.checks.probe.tools import SHAPE, compare, graphed, values

_IMAGE = (2, 16, 12, 10)
_READER_DEPTH = 4

Reduce = Callable[[Tensor], Tensor]
Pattern = Callable[[Tensor, Reduce], list[Tensor]]
"""A program around one reduction. It runs on the CPU too, which gives the right answer."""


def run_pattern(pattern: Pattern, reduce: Reduce, dtype: torch.dtype = torch.bfloat16, replays: bool = True) -> Seen:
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
        inputs = [values(rank, shape_for(pattern), dtype, draw) for rank in range(dist.get_world_size())]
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


def shape_for(pattern: Pattern) -> tuple[int, ...]:
    return _IMAGE if pattern is convolved else SHAPE


@functools.cache
def _shifter(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A weight that only moves values, so that products are exact in every dtype."""
    return torch.eye(size).roll(3, 0).to(dtype).to(device)


@functools.cache
def _kernel(dtype: torch.dtype, device: torch.device) -> Tensor:
    weight = torch.zeros(_IMAGE[1], _IMAGE[1], 3, 3)
    weight[:, :, 0, 1] = torch.eye(_IMAGE[1]).roll(3, 0)
    return weight.to(dtype).to(device)


@functools.cache
def _routing(dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.tensor([[0, 1]] * SHAPE[0]).to(device), torch.full((SHAPE[0], 2), 0.5).to(dtype).to(device)


def project(x: Tensor) -> Tensor:
    return x @ _shifter(x.shape[-1], x.dtype, x.device)


def fresh_product(x: Tensor, reduce: Reduce) -> list[Tensor]:
    return [reduce(project(x))]


def fresh_elementwise(x: Tensor, reduce: Reduce) -> list[Tensor]:
    return [reduce(F.linear(x, _shifter(x.shape[-1], x.dtype, x.device)) + x)]


def flushed(x: Tensor, reduce: Reduce) -> list[Tensor]:
    y = project(x)
    bridge.mark_step()
    return [reduce(y)]


def computed(x: Tensor, reduce: Reduce) -> list[Tensor]:
    y = project(x)
    bridge.mark_step()
    return [x * 2, reduce(y)]


def computed_and_read(x: Tensor, reduce: Reduce) -> list[Tensor]:
    y = project(x)
    bridge.mark_step()
    return [_slow_read(y), reduce(y)]


def earlier_reader(x: Tensor, reduce: Reduce) -> list[Tensor]:
    y = project(x)
    return [_slow_read(y), reduce(y)]


def _slow_read(x: Tensor) -> Tensor:
    """It reads `x` last, which gives a collective that starts early the time to overwrite it."""
    y = x
    for _ in range(_READER_DEPTH):
        y = project(y).relu()
    return y + x


def whole_view(x: Tensor, reduce: Reduce) -> list[Tensor]:
    return [reduce(project(x).view(2, -1, x.shape[-1]))]


def strided_view(x: Tensor, reduce: Reduce) -> list[Tensor]:
    return [reduce(project(x)[:, 3:67])]


def given(x: Tensor, reduce: Reduce) -> list[Tensor]:
    return [project(x), reduce(x)]


def convolved(x: Tensor, reduce: Reduce) -> list[Tensor]:
    return [reduce(F.conv2d(x, _kernel(x.dtype, x.device), padding=1).relu())]


def masked(x: Tensor, reduce: Reduce) -> list[Tensor]:
    return [reduce(project(x).masked_fill_(x > 5, 0))]


def masked_and_overwritten(x: Tensor, reduce: Reduce) -> list[Tensor]:
    y = project(x).masked_fill_(x > 5, 0)
    return [reduce(y.copy_(y + x))]


def written_through_view(x: Tensor, reduce: Reduce) -> list[Tensor]:
    y = project(x)
    y[:5] = x[5:10]
    return [reduce(y)]


def cloned(x: Tensor, reduce: Reduce) -> list[Tensor]:
    y = project(x)
    return [y, reduce(y.clone())]


def twins(x: Tensor, reduce: Reduce) -> list[Tensor]:
    y = project(x)
    return [y + x, reduce(y + x)]


def experts(x: Tensor, reduce: Reduce) -> list[Tensor]:
    if x.is_cpu:
        return [reduce(project(project(x).square()))]
    weights = [_shifter(x.shape[-1], x.dtype, x.device)] * 2
    routing = _routing(x.dtype, x.device)
    return [reduce(torch.ops.hpu.mixture_of_experts(x, *routing, weights, weights, weights, False, "relu", 0, 1))]


def narrow_integers(x: Tensor, reduce: Reduce) -> list[Tensor]:
    return [reduce(project(x).to(torch.int8))]
