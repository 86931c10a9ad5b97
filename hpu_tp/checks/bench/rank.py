"""What each rank of `hpu-tp bench` measures, on the built-in MiniMax-M2."""

import functools
import zlib
from collections.abc import Callable, Iterator

import msgspec
import torch
import torch.distributed as dist
from msgspec import Struct
from torch import Tensor

from hpu_tp import bridge
from hpu_tp.checks.bench.results import Samples
from hpu_tp.checks.bench.timing import MILLISECONDS, interleaved, timed
from hpu_tp.checks.reference import NARROW
from hpu_tp.checks.variants import VARIANTS, Variant, collectives_of
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.launch.job import Backend, joined_world
from hpu_tp.models.checkpoint import Checkpoint
from hpu_tp.models.config import ModelConfig
from hpu_tp.models.minimax_m2 import ModelOptions
from hpu_tp.models.qk_norm import REPLICATING
from hpu_tp.models.runner import Runner
from hpu_tp.models.shard import Shard
from hpu_tp.settings import Settings
from hpu_tp.version import is_emulated
from hpu_tp.watchdog import watch as watchdog

FLOOR = "floor: collectives"
OPERANDS = {"bf16": False, "FP8": True}
"""Whether each linear ends in a view, as vLLM's block-FP8 linears do."""
_CONTEXT = 16
_MIB = 2**20


class Measurement(Struct, frozen=True, kw_only=True):
    """`measure` names a function. Without `model`, the weights are random, and sized by `width`."""

    measure: str
    backend: Backend
    nproc: int
    layers: int
    rounds: int
    batch: int
    model: str | None = None
    width: int = 1
    variants: tuple[str, ...] = tuple(VARIANTS)
    counts_launches: bool = False
    """Counting takes time of its own, so it is on only where nothing is timed."""


class RankSamples(Struct, frozen=True):
    samples: Samples
    emulated: bool


def random_config(layers: int, width: int = 1) -> ModelConfig:
    """The demo's narrow MiniMax-M2, with its hidden size, heads and experts `width` times as wide."""
    wider = {name: NARROW[name] * width for name in ("hidden_size", "head_dim", "rotary_dim", "intermediate_size")}
    return msgspec.convert({**NARROW, **wider, "num_hidden_layers": layers}, ModelConfig)


class RandomCheckpoint(Checkpoint):
    """Draws each tensor from its name, so that all ranks agree without a file, or transformers to write one."""

    def __init__(self, config: ModelConfig) -> None:
        self.config, self._stacked = config, False
        self.shapes = dict(self._expected_shapes())
        self._generator = torch.Generator()

    def read(self, name: str, *index: int | slice) -> Tensor:
        shape = self.shapes[name]
        values = torch.rand(shape, generator=self._generator.manual_seed(zlib.crc32(name.encode())))
        return (values + 0.5 if name.endswith("norm.weight") else (values - 0.5) * shape[-1] ** -0.5)[index]


def device_of(asked: Measurement) -> str:
    return "cpu" if asked.backend == "gloo" else "hpu"


def dtype_of(asked: Measurement) -> torch.dtype:
    """Most CPUs have no bf16 arithmetic. The bridge treats the two alike, so the counts are the same."""
    return torch.bfloat16 if asked.backend == "gaudi" else torch.float32


def load_shard(asked: Measurement, rank: int, size: int, *, layers: int | None = None, full_qk: bool = True) -> Shard:
    layers = layers or asked.layers
    source = (
        Checkpoint(asked.model, layers=layers) if asked.model else RandomCheckpoint(random_config(layers, asked.width))
    )
    return Shard(source, rank, size, device=device_of(asked), dtype=dtype_of(asked), full_qk=full_qk)


def tuned_settings() -> Settings:
    """Of the user's settings only the two thresholds count: the variants fix the rest."""
    given = Settings.from_env()
    return Settings(isolate_bytes=given.isolate_bytes, qk_norm_tokens=given.qk_norm_tokens)


def options_for(asked: Measurement, variant: Variant, fp8_operands: bool = False) -> ModelOptions:
    return ModelOptions(
        qk_norm=variant.qk_norm,
        qk_norm_tokens=tuned_settings().qk_norm_tokens,
        max_batch=asked.batch,
        max_length=_CONTEXT,
        layer_marks=variant.layer_marks,
        fp8_operands=fp8_operands,
    )


class Decoder:
    """Calling it takes one step of one token for each sequence. With HPU graphs, the first call captures.

    Shapes are static and attention reads the whole cache, so a step costs the same at any position. It stays at 0.
    """

    def __init__(self, asked: Measurement, shard: Shard, variant: Variant, *, fp8_operands: bool = False) -> None:
        self._runner = Runner(shard, variant.collectives(tuned_settings()), options_for(asked, variant, fp8_operands))
        self._prompts = [[index % shard.config.vocab_size] for index in range(asked.batch)]

    def __call__(self) -> Tensor:
        return self._runner.prefill(self._prompts)


def launches(asked: Measurement) -> Samples:
    shard = load_shard(asked, dist.get_rank(), dist.get_world_size())

    def decoder(fp8_operands: bool, variant: str) -> Decoder:
        return Decoder(asked, shard, VARIANTS[variant], fp8_operands=fp8_operands)

    return {operands: count_each(asked, functools.partial(decoder, views)) for operands, views in OPERANDS.items()}


def count_each(asked: Measurement, make_decoder: Callable[[str], Callable[[], Tensor]]) -> dict[str, list[float]]:
    launches, collectives = {}, {}
    for name in asked.variants:
        decode = make_decoder(name)
        collectives[name] = collectives_of(decode)  # Python sees them only in this first step, which captures.
        before = bridge.launches()
        decode()
        launches[name] = [float(bridge.launches() - before)]
        watchdog.show_progress()
    return {**launches, FLOOR: [min(collectives.values())]}


def steps(asked: Measurement) -> Samples:
    """Wall time, from the tokens on the host to the logits on the host."""
    shard = load_shard(asked, dist.get_rank(), dist.get_world_size())
    decoders = {name: Decoder(asked, shard, VARIANTS[name]) for name in asked.variants}
    answers = {name: decode() for name, decode in decoders.items()}
    if shard.dtype is torch.float32:  # In bf16, rounding can change a choice of expert. `verify` judges that.
        check_equal(answers)
    trials = {name: timed(decode, MILLISECONDS) for name, decode in decoders.items()}
    if asked.backend == "gloo":
        variances = torch.zeros(asked.batch, 2)
        trials["one all-reduce"] = timed(lambda: dist.all_reduce(variances), MILLISECONDS, calls=20)
    return {"ms": interleaved(trials, asked.rounds, warm_ups=2)}


def check_equal(answers: dict[str, torch.Tensor]) -> None:
    (first, expected), *others = answers.items()
    for name, logits in others:
        if not torch.allclose(logits, expected, rtol=1e-3, atol=1e-3):
            raise HpuTpError(f"{name} and {first} give different logits, so their times mean nothing: run hpu-tp demo")


def warm_up(asked: Measurement) -> Samples:
    """Of one variant, in a process that has compiled nothing yet."""
    (name,) = asked.variants
    variant, hpu = VARIANTS[name], torch.get_device_module("hpu")
    full_qk = variant.qk_norm in REPLICATING
    decode = Decoder(asked, load_shard(asked, dist.get_rank(), dist.get_world_size(), full_qk=full_qk), variant)
    dist.barrier()
    bridge.synchronize()
    before = bridge.compilations()
    seconds = timed(decode, 1)()
    decode()
    found = {
        "warm-up, s": seconds,
        "recipes": bridge.compilations() - before,
        "peak memory, MiB": hpu.max_memory_allocated() / _MIB,
    }
    return {name: {column: [value] for column, value in found.items()}}


MEASURES = {measure.__name__: measure for measure in (launches, steps, warm_up)}


def measure_on_rank(asked: Measurement) -> Iterator[RankSamples]:
    return in_world(MEASURES[asked.measure], asked)


def in_world(measure: Callable[[Measurement], Samples], asked: Measurement) -> Iterator[RankSamples]:
    watchdog.record_nothing()
    with joined_world(asked.backend):
        if asked.backend != "gloo" and bridge.state() is not bridge.State.LAZY_COLLECTIVES:
            raise InputError("this figure needs HPU graphs: set PT_HPU_LAZY_MODE=1 PT_HPU_ENABLE_LAZY_COLLECTIVES=true")
        yield RankSamples(measure(asked), is_emulated(bridge.version()))
