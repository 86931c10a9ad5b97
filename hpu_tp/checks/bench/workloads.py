"""The models that the ranks run, and the calls of each variant."""

import zlib

import msgspec
import torch
from torch import Tensor

from hpu_tp.checks.bench.job import Job, Variant
from hpu_tp.checks.reference import NARROW
from hpu_tp.collectives.communicator import Communicator
from hpu_tp.collectives.stock import Stock
from hpu_tp.models.checkpoint import Checkpoint
from hpu_tp.models.config import ModelConfig
from hpu_tp.models.minimax_m2 import Collectives, ModelOptions
from hpu_tp.models.runner import Runner
from hpu_tp.models.shard import Shard
from hpu_tp.settings import Settings

_CONTEXT = 16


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


def device_of(job: Job) -> str:
    return "cpu" if job.backend == "gloo" else "hpu"


def dtype_of(job: Job) -> torch.dtype:
    """Most CPUs have no bf16 arithmetic. The bridge treats the two alike, so the counts are the same."""
    return torch.bfloat16 if job.backend == "gaudi" else torch.float32


def load_shard(job: Job, rank: int, size: int, *, layers: int | None = None, full_qk: bool = True) -> Shard:
    layers = layers or job.layers
    source = Checkpoint(job.model, layers=layers) if job.model else RandomCheckpoint(random_config(layers, job.width))
    return Shard(source, rank, size, device=device_of(job), dtype=dtype_of(job), full_qk=full_qk)


def collectives_for(variant: Variant, group: torch.distributed.ProcessGroup | None = None) -> Collectives:
    if variant.calls == "safe" or variant.calls == "auto":
        return Communicator(group, msgspec.structs.replace(tuned_settings(), mode=variant.calls))
    return Stock(group, mark=variant.calls == "stock")


def tuned_settings() -> Settings:
    """Of the user's settings only the two thresholds count: the variants fix the rest."""
    given = Settings.from_env()
    return Settings(isolate_bytes=given.isolate_bytes, qk_norm_tokens=given.qk_norm_tokens)


def options_for(job: Job, variant: Variant, fp8_operands: bool = False) -> ModelOptions:
    return ModelOptions(
        qk_norm=variant.qk_norm,
        qk_norm_tokens=tuned_settings().qk_norm_tokens,
        max_batch=job.batch,
        max_length=_CONTEXT,
        layer_marks=variant.layer_marks,
        fp8_operands=fp8_operands,
    )


class Decoder:
    """Calling it takes one step of one token for each sequence. With HPU graphs, the first call captures.

    Shapes are static and attention reads the whole cache, so a step costs the same at any position. It stays at 0.
    """

    def __init__(
        self,
        job: Job,
        shard: Shard,
        variant: Variant,
        comm: Collectives | None = None,
        *,
        fp8_operands: bool = False,
        graphs: bool | None = None,
    ) -> None:
        options = options_for(job, variant, fp8_operands)
        self._runner = Runner(shard, comm or collectives_for(variant), options, graphs=graphs)
        self._prompts = [[index % shard.config.vocab_size] for index in range(job.batch)]

    def __call__(self) -> Tensor:
        return self._runner.prefill(self._prompts)
