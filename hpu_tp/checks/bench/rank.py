"""What each rank of `hpu-tp bench` measures, on the built-in MiniMax-M2."""

import functools
import pkgutil
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from hpu_tp import bridge
from hpu_tp.checks.bench.results import Samples
from hpu_tp.checks.bench.timing import MILLISECONDS, interleaved, timed
from hpu_tp.checks.built_in import VARIANTS, BuiltIn, collectives_of
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.launch.job import Backend, joined_world
from hpu_tp.models.qk_norm import REPLICATING
from hpu_tp.models.runner import Runner
from hpu_tp.models.shard import Shard
from hpu_tp.settings import Settings
from hpu_tp.watchdog import watch as watchdog

FLOOR = "floor: collectives"
OPERANDS = {"bf16": False, "FP8": True}
"""Whether each linear ends in a view, as vLLM's block-FP8 linears do."""
CONTEXT = 16
_MIB = 2**20


class Measurement(Struct, frozen=True, kw_only=True):
    """`measure` names the function that gets this, as in "module:function"."""

    measure: str
    backend: Backend
    nproc: int
    model: BuiltIn
    rounds: int
    batch: int
    variants: tuple[str, ...] = tuple(VARIANTS)
    counts_launches: bool = False
    """Counting takes time of its own, so it is on only where nothing is timed."""

    def shard(self, *, full_qk: bool = True) -> Shard:
        """Most CPUs have no bf16 arithmetic. The bridge treats fp32 alike, so the counts are the same."""
        dtype = "bfloat16" if self.backend == "gaudi" else "float32"
        return replace(self.model, dtype=dtype).shard(full_qk=full_qk)


def measure_on_rank(asked: Measurement) -> Iterator[Samples]:
    measure = pkgutil.resolve_name(asked.measure)
    watchdog.record_nothing()
    with joined_world(asked.backend):
        if bridge.state() is not bridge.State.LAZY_COLLECTIVES:
            raise InputError("this figure needs HPU graphs: set PT_HPU_LAZY_MODE=1 PT_HPU_ENABLE_LAZY_COLLECTIVES=true")
        yield measure(asked)


def decoder(asked: Measurement, shard: Shard, name: str, *, fp8_operands: bool = False) -> Callable[[], Tensor]:
    """One step of that variant, of one token for each sequence. With HPU graphs, the first call captures.

    Shapes are static and attention reads the whole cache, so a step costs the same at any position. It stays at 0.
    """
    variant, given = VARIANTS[name], Settings.from_env()
    # Of the user's settings only the two thresholds count: the variants fix the rest.
    settings = Settings(isolate_bytes=given.isolate_bytes, qk_norm_tokens=given.qk_norm_tokens)
    options = variant.options(settings, max_batch=asked.batch, max_length=CONTEXT, fp8_operands=fp8_operands)
    prompts = [[index % shard.config.vocab_size] for index in range(asked.batch)]
    return functools.partial(Runner(shard, variant.collectives(settings), options).prefill, prompts)


def launches(asked: Measurement) -> Samples:
    shard = asked.shard()
    return {operands: _count_launches(asked, shard, views) for operands, views in OPERANDS.items()}


def _count_launches(asked: Measurement, shard: Shard, fp8_operands: bool) -> dict[str, list[float]]:
    launches, collectives = {}, {}
    for name in asked.variants:
        decode = decoder(asked, shard, name, fp8_operands=fp8_operands)
        collectives[name] = collectives_of(decode)  # Python sees them only in this first step, which captures.
        before = bridge.launches()
        decode()
        launches[name] = [float(bridge.launches() - before)]
        watchdog.show_progress()
    return {**launches, FLOOR: [min(collectives.values())]}


def steps(asked: Measurement) -> Samples:
    """Wall time, from the tokens on the host to the logits on the host."""
    shard = asked.shard()
    decoders = {name: decoder(asked, shard, name) for name in asked.variants}
    answers = {name: decode() for name, decode in decoders.items()}
    if shard.dtype is torch.float32:  # In bf16, rounding can change a choice of expert. `verify` judges that.
        check_equal(answers)
    trials = {name: timed(decode, MILLISECONDS) for name, decode in decoders.items()}
    return {"ms": interleaved(trials, asked.rounds, warm_ups=2)}


def check_equal(answers: dict[str, torch.Tensor]) -> None:
    (first, expected), *others = answers.items()
    for name, logits in others:
        if not torch.allclose(logits, expected, rtol=1e-3, atol=1e-3):
            raise HpuTpError(f"{name} and {first} give different logits, so their times mean nothing: run hpu-tp demo")


def warm_up(asked: Measurement) -> Samples:
    """Of one variant, in a process that has compiled nothing yet."""
    (name,) = asked.variants
    decode = decoder(asked, asked.shard(full_qk=VARIANTS[name].qk_norm in REPLICATING), name)
    dist.barrier()
    bridge.synchronize()
    before = bridge.compilations()
    seconds = timed(decode, 1)()
    decode()
    recipes, peak = bridge.compilations() - before, torch.get_device_module("hpu").max_memory_allocated()
    return {name: {"warm-up, s": [seconds], "recipes": [recipes], "peak memory, MiB": [peak / _MIB]}}
