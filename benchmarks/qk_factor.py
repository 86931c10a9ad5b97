"""The q/k factor beside the alternatives. Nothing here runs on a Gaudi.

    python -m benchmarks.qk_factor [memory] [time] [start-up] [accuracy]      at MiniMax-M2's real width
    .venv-vllm/bin/python -m benchmarks.qk_factor served                      narrow models on vllm-gaudi

The exit status is 1 if a figure misses its limit.
"""

import contextlib
import dataclasses
import functools
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm

from hpu_tp.checks.bench.rank import interleaved
from hpu_tp.launch.scratch import scratch_folder
from hpu_tp.models.qk_factor import AT_ONCE, FP8, Projection, QkFactor, Rounded, fill, on_host, unrounded
from hpu_tp.models.qk_norm import QkNorm

LAYERS, WIDTH, TP = 62, 3072, 8
NORM = QkNorm(strategy="replicated", q_heads=48, kv_heads=8, head_dim=128, rank=0, size=TP)
SHARD, WHOLE = [768, 128, 128], [6144, 1024, 128]  # The rows of q, k and v.
BF16 = torch.bfloat16


class Measured(NamedTuple):
    what: str
    figure: float
    limit: float


class FirstRank(NamedTuple):
    """Its peers answer at once. They hold its weights with the channels shifted, and add nothing to a sum."""

    size: int
    rank: int = 0

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def all_gather(self, x: Tensor, dim: int = -1) -> Tensor:
        return torch.cat([x.roll(rank, 0) for rank in range(self.size)], dim)


def memory() -> Iterator[Measured]:
    for name, itemsize in (("bf16", 2), ("FP8", 1)):
        with torch.device("meta"):
            factor = QkFactor(NORM, WIDTH, BF16, fp8=name == "FP8")
        instead = (sum(WHOLE) - sum(SHARD)) * WIDTH * itemsize * LAYERS / 2**30
        what = f"{name}, GiB on each rank, where all of q and k take {instead:.2f}"
        yield Measured(what, LAYERS * factor.nbytes / 2**30, min(1.3, instead))


@torch.inference_mode()
def extra_time() -> Iterator[Measured]:
    """CPU time in fp32, which every CPU has hardware for. Several layers take turns, so that none stays in a cache."""
    layers = [(_random(sum(SHARD)), _random(sum(WHOLE)), QkFactor(NORM, WIDTH, torch.float32)) for _ in range(4)]
    for _, _, factor in layers:
        for buffer in factor.buffers():
            buffer.uniform_()
    weights = torch.ones(SHARD[0]), torch.ones(SHARD[1])

    def step(variant: str, x: Tensor) -> None:
        for shard, whole, factor in layers:
            q, k, _ = linear(x, whole).split(WHOLE, -1) if variant == "whole" else linear(x, shard).split(SHARD, -1)
            if variant == "whole":
                NORM.from_full(q, k, *weights)
            elif variant == "factor":
                NORM.from_factor(q, k, *weights, factor(x))
            else:
                NORM.from_shards(q, k, *weights, lambda own: own)

    for tokens in (1, 4, 16, 64):
        steps = {name: functools.partial(step, name, _random(tokens)) for name in ("shard", "whole", "factor")}
        samples = interleaved(steps, rounds=11, clock=time.thread_time)
        taken = {name: 1e3 * statistics.median(times) / len(layers) for name, times in samples.items()}
        ours, theirs = taken["factor"] - taken["shard"], taken["whole"] - taken["shard"]
        yield Measured(f"{tokens} tokens, a layer's extra {ours:,.0f} µs over {theirs:,.0f}", ours / theirs, 0.65)


def start_up() -> Iterator[Measured]:
    """The host's work in one round of one rank, for FP8, which is the slower. A device would run the products."""
    for size in (8, 4):
        norm, layers = dataclasses.replace(NORM, size=size), AT_ONCE * size
        outputs = torch.randn(WIDTH + 1, sum(norm.own_widths), dtype=BF16)
        projection = Projection(lambda x, outputs=outputs: outputs[: len(x)])  # type: ignore[misc]
        factors = [QkFactor(norm, WIDTH, BF16, fp8=True) for _ in range(layers)]
        torch.ops.hpu.fp8_gemm_v2 = lambda x, _, weight, *rest: torch.ones(len(x), len(weight))
        held, began = psutil.Process().memory_info().rss, (time.perf_counter(), time.process_time())
        fill(factors, [projection] * layers, norm, FirstRank(size))
        rounds = -(-LAYERS // layers)
        wall, cpu = rounds * (time.perf_counter() - began[0]), rounds * (time.process_time() - began[1])
        yield Measured(f"TP {size}, seconds for {LAYERS} layers ({cpu:.0f} of CPU time)", wall, 30)
        if size == TP:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            yield Measured("GB of host memory on a rank, at the peak", (peak - held) / 1e9, 1)


def accuracy() -> Iterator[Measured]:
    """Against fp64 on the same weights and inputs. Plain torch stands in for the Gaudi's FP8 product."""
    torch.ops.hpu.fp8_gemm_v2 = lambda x, _, weight, *rest: linear(x.float(), weight.float()) * rest[4]
    # As in trained weights, a few directions carry most of the output.
    mixed = ((_random(sum(WHOLE[:2])) / torch.arange(1, WIDTH + 1) ** 0.5) @ _random(WIDTH)).to(BF16)
    for name, rounded in (("bf16", unrounded), ("FP8", _per_token)):
        yield from _error_ratios(name, on_host(rounded(mixed)), rounded)


def _error_ratios(name: str, weight: Tensor, rounded: Callable[[Tensor], Rounded]) -> Iterator[Measured]:
    norm = dataclasses.replace(NORM, size=1)
    projection = Projection(lambda x: linear(on_host(rounded(x)), weight).to(BF16), rounded)
    factor, ones = QkFactor(norm, WIDTH, BF16, fp8=name == "FP8"), [torch.ones(rows) for rows in WHOLE[:2]]
    if misfit := fill([factor], [projection], norm, FirstRank(1)):
        raise SystemExit(misfit)
    for large in (0, 1, 4):
        x = _random(64).scatter(1, torch.randint(WIDTH, (64, large)), 1000 * torch.rand(64, large) + 500).to(BF16)
        q, k = projection.apply(x).split(WHOLE[:2], -1)
        exact = [rms_norm(y, y.shape[-1:]) for y in linear(x.double(), weight.double()).split(WHOLE[:2], -1)]
        ours, fused = norm.from_factor(q, k, *ones, factor(*rounded(x))), norm.from_full(q, k, *ones)
        worst = max((a - y).norm() / (b - y).norm() for a, b, y in zip(ours, fused, exact, strict=True))
        yield Measured(f"{name}, {large} very large channels: the error of q or k over fused's", worst.item(), 1.1)


def served() -> Iterator[Measured]:
    """The median error of a log-probability against transformers', on the emulator at TP 2."""
    from tools.runner.checkpoints import VOCABULARY, TinyModel
    from tools.runner.engines import EngineSetup, Rig

    prompts = torch.randint(VOCABULARY, (64, 11)).tolist()
    with scratch_folder("engines") as folder, contextlib.closing(Rig(folder, {})) as rig, contextlib.ExitStack() as end:
        for name, model in (("bf16", TinyModel()), ("FP8", TinyModel(fp8="block"))):
            setups = [EngineSetup(fp32=False, qk_norm=qk_norm, model=model) for qk_norm in ("adaptive", "fused")]
            engines = [end.enter_context(contextlib.closing(rig.start(setup))) for setup in setups]
            for inputs in ("plain inputs", "3 very large channels"):
                ours, fused = (engine.generate(prompts, 4).typical_error for engine in engines)
                yield Measured(f"{name}, {inputs}: {ours:.4f} over fused's {fused:.4f}", ours / fused, 1.1)
                _enlarge_channels(rig.checkpoint(model).reference)
                for engine in engines:
                    engine.on_workers(lambda worker: _enlarge_channels(worker.get_model()))


def _enlarge_channels(model: Any) -> None:
    """To 64 times the others. Powers of two, so that the weights of every dtype stay what they were."""
    gains = torch.full((model.config.hidden_size,), 1 / 8).index_fill(0, torch.tensor([3, 100, 201]), 8)
    for layer in model.model.layers:
        weight = layer.input_layernorm.weight.data
        weight.mul_(gains.to(weight.dtype).to(weight.device))


def _per_token(x: Tensor) -> Rounded:
    scale = x.float().abs().amax(dim=-1, keepdim=True) / 448
    return (x / scale).to(FP8), scale


def _random(rows: int) -> Tensor:
    return torch.randn(rows, WIDTH)


# The peak of memory is the process's, so its figure comes first.
FIGURES = {"start-up": start_up, "memory": memory, "time": extra_time, "accuracy": accuracy, "served": served}


def main(names: list[str]) -> int:
    if unknown := set(names) - FIGURES.keys():
        print(f"{', '.join(unknown)} is not a figure: choose from {', '.join(FIGURES)}", file=sys.stderr)
        return 2
    torch.set_num_threads(1)
    missed = False
    for name in filter((set(names) or FIGURES.keys() - {"served"}).__contains__, FIGURES):
        torch.manual_seed(0)
        for what, figure, limit in FIGURES[name]():
            missed |= not figure <= limit
            print(f"{name}: {what}: {figure:.3g} ({'within' if figure <= limit else 'MISSES'} {limit:.3g})", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
