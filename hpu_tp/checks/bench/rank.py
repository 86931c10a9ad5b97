"""What each rank of `hpu-tp bench` measures, on the built-in MiniMax-M2."""

import contextlib
import functools
import gc
import time
from collections.abc import Callable, Iterator, Mapping

import torch
import torch.distributed as dist
from msgspec import Struct
from torch import Tensor

from hpu_tp import bridge
from hpu_tp.checks.bench.results import Samples
from hpu_tp.checks.built_in import VARIANTS, BuiltIn, collectives_of
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.launch.job import Backend, joined_world
from hpu_tp.models.qk_norm import REPLICATING
from hpu_tp.models.runner import Runner
from hpu_tp.models.shard import Shard
from hpu_tp.settings import Settings
from hpu_tp.watchdog import watch as watchdog

_CONTEXT = 16
_WARM_UP_ROUNDS = 2


class BenchRequest(Struct, frozen=True):
    """Launches are counted at each of `tp_sizes`, and the rest runs at the first."""

    backend: Backend
    model: BuiltIn
    tp_sizes: tuple[int, ...]
    batch: int
    rounds: int
    variants: tuple[str, ...] = tuple(VARIANTS)


@contextlib.contextmanager
def _loaded(asked: BenchRequest) -> Iterator[Shard]:
    watchdog.record_nothing()
    with joined_world(asked.backend):
        if bridge.state() is not bridge.State.LAZY_COLLECTIVES:
            raise InputError("this figure needs HPU graphs: set PT_HPU_LAZY_MODE=1 PT_HPU_ENABLE_LAZY_COLLECTIVES=true")
        yield asked.model.shard(full_qk=any(VARIANTS[name].qk_norm in REPLICATING for name in asked.variants))


def _decoder(shard: Shard, name: str, batch: int, *, fp8_operands: bool = False) -> Callable[[], Tensor]:
    """One step of that variant, of one token for each sequence. With HPU graphs, the first call captures.

    Shapes are static and attention reads the whole cache, so a step costs the same at any position. It stays at 0.
    """
    variant, given = VARIANTS[name], Settings.from_env()
    # Of the user's settings only the two thresholds count: the variants fix the rest.
    settings = Settings(isolate_bytes=given.isolate_bytes, qk_norm_tokens=given.qk_norm_tokens)
    options = variant.options(settings, max_batch=batch, max_length=_CONTEXT, fp8_operands=fp8_operands)
    prompts = [[index % shard.config.vocab_size] for index in range(batch)]
    return functools.partial(Runner(shard, variant.collectives(settings), options).prefill, prompts)


def launches(asked: BenchRequest) -> Iterator[Samples]:
    with _loaded(asked) as shard:
        yield {operands: _count_launches(asked, shard, fp8_operands=operands == "FP8") for operands in ("bf16", "FP8")}


def _count_launches(asked: BenchRequest, shard: Shard, *, fp8_operands: bool) -> dict[str, list[float]]:
    launches, collectives = {}, []
    for name in asked.variants:
        decode = _decoder(shard, name, asked.batch, fp8_operands=fp8_operands)
        collectives.append(collectives_of(decode))  # Python sees them only in this first step, which captures.
        before = bridge.launches()
        decode()
        launches[name] = [float(bridge.launches() - before)]
        watchdog.show_progress()
    return {**launches, "floor: collectives": [min(collectives)]}


def steps(asked: BenchRequest) -> Iterator[Samples]:
    """Wall time, from the tokens on the host to the logits on the host."""
    with _loaded(asked) as shard:
        decoders = {name: _decoder(shard, name, asked.batch) for name in asked.variants}
        answers = {name: decode() for name, decode in decoders.items()}
        if shard.dtype is torch.float32:  # In bf16, rounding can change a choice of expert. `verify` judges that.
            check_equal(answers)
        yield {"ms": interleaved(decoders, asked.rounds)}


def check_equal(answers: dict[str, Tensor]) -> None:
    (first, expected), *others = answers.items()
    for name, logits in others:
        if not torch.allclose(logits, expected, rtol=1e-3, atol=1e-3):
            raise HpuTpError(f"{name} and {first} give different logits, so their times mean nothing: run hpu-tp demo")


def interleaved(
    actions: Mapping[str, Callable[[], object]], rounds: int, clock: Callable[[], float] = time.perf_counter
) -> dict[str, list[float]]:
    """The milliseconds of each action in each round. The order rotates, so that all meet the same machine."""
    names = list(actions)
    samples: dict[str, list[float]] = {name: [] for name in names}
    # An action pays for collecting its own garbage, but not the last one's, nor for a walk over all of torch's objects.
    gc.freeze()
    for turn in range(_WARM_UP_ROUNDS + rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            gc.collect()
            start = clock()
            actions[name]()
            samples[name].append(1e3 * (clock() - start))
            watchdog.show_progress()
    gc.unfreeze()
    return {name: taken[_WARM_UP_ROUNDS:] for name, taken in samples.items()}


def warm_up(asked: BenchRequest) -> Iterator[Samples]:
    """Of one variant, in a process that has compiled nothing yet."""
    (name,) = asked.variants
    with _loaded(asked) as shard:
        decode = _decoder(shard, name, asked.batch)
        dist.barrier()
        bridge.synchronize()
        before = bridge.compilations()
        start = time.perf_counter()
        decode()
        seconds = time.perf_counter() - start
        decode()
        recipes, peak = bridge.compilations() - before, torch.get_device_module("hpu").max_memory_allocated()
        yield {name: {"warm-up, s": [seconds], "recipes": [recipes], "peak memory, MiB": [peak / 2**20]}}
