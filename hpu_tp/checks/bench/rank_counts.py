"""Counts the launches of a replayed decode step."""

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from hpu_tp import bridge
from hpu_tp.checks.bench.job import FLOOR, OPERANDS, VARIANTS, Job, Samples
from hpu_tp.checks.bench.patterns import PATTERNS, Pattern, PatternModel
from hpu_tp.checks.bench.workloads import Decoder, collectives_for, load_shard
from hpu_tp.checks.counting import collectives_of
from hpu_tp.collectives.steps import step
from hpu_tp.watchdog import watch as watchdog


def minimax(job: Job) -> Samples:
    shard = load_shard(job, dist.get_rank(), dist.get_world_size())

    def decoder(fp8_operands: bool, variant: str) -> Decoder:
        return Decoder(job, shard, VARIANTS[variant], fp8_operands=fp8_operands)

    return {operands: _count_each(job, functools.partial(decoder, views)) for operands, views in OPERANDS.items()}


def patterns(job: Job) -> Samples:
    return {
        f"{model}, {operands}": _count_each(job, functools.partial(pattern_decoder, job, pattern, views))
        for model, pattern in PATTERNS.items()
        for operands, views in OPERANDS.items()
    }


def pattern_decoder(job: Job, pattern: Pattern, fp8_operands: bool, variant: str) -> Callable[[], Tensor]:
    shortened = pattern._replace(layers=min(pattern.layers, job.layers))
    model = PatternModel(shortened, collectives_for(VARIANTS[variant]), fp8_operands, "hpu")
    bridge.wrap_in_hpu_graph(model, disable_tensor_cache=True)
    tokens = torch.arange(job.batch).view(-1, 1) * 67

    @torch.inference_mode()
    def decode() -> Tensor:
        with step():
            return model.logits(model(tokens.to("hpu"))).cpu()

    return decode


def _count_each(job: Job, make_decoder: Callable[[str], Callable[[], Tensor]]) -> dict[str, list[float]]:
    launches, collectives = {}, {}
    for name in job.variants:
        decode = make_decoder(name)
        collectives[name] = collectives_of(decode)  # Python sees them only in this first step, which captures.
        before = bridge.launches()
        decode()
        launches[name] = [float(bridge.launches() - before)]
        watchdog.show_progress()
    return {**launches, FLOOR: [min(collectives.values())]}
