"""Times whole decode steps, and what it takes to get ready for them."""

import gc
import time
from collections.abc import Callable

import psutil
import torch
import torch.distributed as dist

from hpu_tp import bridge
from hpu_tp.checks.bench.job import AUTO, VARIANTS, Job, Samples
from hpu_tp.checks.bench.timing import MILLISECONDS, Trial, interleaved, timed
from hpu_tp.checks.bench.workloads import Decoder, load_shard
from hpu_tp.errors import HpuTpError
from hpu_tp.models.qk_norm import REPLICATING
from hpu_tp.models.shard import Shard

DEPTH_FACTORS = (1, 3, 10)
_MIB = 2**20


def steps(job: Job) -> Samples:
    """Wall time, from the tokens on the host to the logits on the host."""
    shard = load_shard(job, dist.get_rank(), dist.get_world_size())
    decoders = {name: Decoder(job, shard, VARIANTS[name]) for name in job.variants}
    answers = {name: decode() for name, decode in decoders.items()}
    if shard.dtype is torch.float32:  # In bf16, rounding can change a choice of expert. `verify` judges that.
        check_equal(answers)
    trials = {name: timed(decode, MILLISECONDS) for name, decode in decoders.items()}
    if job.backend == "gloo":
        variances = torch.zeros(job.batch, 2)
        trials["one all-reduce"] = timed(lambda: dist.all_reduce(variances), MILLISECONDS, calls=20)
    return {"ms": interleaved(trials, job.rounds, warm_ups=2)}


def check_equal(answers: dict[str, torch.Tensor]) -> None:
    (first, expected), *others = answers.items()
    for name, logits in others:
        if not torch.allclose(logits, expected, rtol=1e-3, atol=1e-3):
            raise HpuTpError(f"{name} and {first} give different logits, so their times mean nothing: run hpu-tp demo")


def warm_up(job: Job) -> Samples:
    """Of one variant, in a process that has compiled nothing yet."""
    (name,) = job.variants
    variant, hpu = VARIANTS[name], torch.get_device_module("hpu")
    full_qk = variant.qk_norm in REPLICATING
    decode = Decoder(job, load_shard(job, dist.get_rank(), dist.get_world_size(), full_qk=full_qk), variant)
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


def depth(job: Job) -> Samples:
    """The host's costs in mode `auto`, for each layer, at several depths."""
    decoders: dict[int, tuple[Shard, Decoder]] = {}
    Decoder(job, load_shard(job, dist.get_rank(), dist.get_world_size(), layers=2), VARIANTS[AUTO])()  # Imports.
    samples: Samples = {}
    for layers in (job.layers * factor for factor in DEPTH_FACTORS):
        before = _resident_bytes()  # All depths stay alive, or a deeper one would reuse the memory of the last.
        shard = load_shard(job, dist.get_rank(), dist.get_world_size(), layers=layers)
        decode = Decoder(job, shard, VARIANTS[AUTO])
        decode()
        decoders[layers] = shard, decode
        samples[f"{layers} layers"] = {"memory, KiB": [(_resident_bytes() - before) / 1024 / layers]}

    def first_step(shard: Shard) -> Trial:
        return _cpu_time_per_layer(lambda: Decoder(job, shard, VARIANTS[AUTO])(), shard)

    stages = {
        "first step, ms": {f"{layers} layers": first_step(shard) for layers, (shard, _) in decoders.items()},
        "replay, ms": {f"{n} layers": _cpu_time_per_layer(decode, shard) for n, (shard, decode) in decoders.items()},
    }
    for stage, trials in stages.items():
        for row, taken in interleaved(trials, job.rounds, warm_ups=0).items():
            samples[row][stage] = taken
    return samples


def _cpu_time_per_layer(action: Callable[[], object], shard: Shard) -> Trial:
    return timed(action, MILLISECONDS / len(shard.layers), clock=time.thread_time)


def _resident_bytes() -> int:
    gc.collect()
    return psutil.Process().memory_info().rss
