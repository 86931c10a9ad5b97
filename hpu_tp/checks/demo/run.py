"""Decodes MiniMax-M2 under each variant on real ranks, and compares the answers with transformers'."""

import random
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch
from msgspec import Struct
from safetensors.torch import load_file
from torch import Tensor

from hpu_tp import bridge
from hpu_tp.checks import reference
from hpu_tp.checks.demo.job import STEPS, Backend, Job, RankReport, variants
from hpu_tp.errors import HpuTpError
from hpu_tp.launch.ranks import launch
from hpu_tp.launch.scratch import scratch_folder
from hpu_tp.models.checkpoint import Checkpoint
from hpu_tp.models.config import ModelConfig
from hpu_tp.settings import Settings, given_values

_PROMPT_LENGTHS = (8, 5)
_STALL_SECONDS = 3600.0  # Long enough to read the real model, or to compile it on a device.

OnProgress = Callable[[str, float], None]
"""Gets what is under way, and the share of the work that is done."""


class VariantResult(Struct, frozen=True, kw_only=True):
    qk_norm: str
    launches_per_step: int | None
    collectives_per_step: int
    max_abs_error: float
    relative_rms_error: float
    tokens: list[list[int]]
    tokens_equal: bool
    ok: bool


class DemoResult(Struct, frozen=True, kw_only=True):
    """`model` is None for the random checkpoint. `reference` is what the errors are measured against."""

    model: str | None
    layers: int
    tp: int
    expert_parallel: bool
    dtype: str
    backend: Backend
    graphs: bool
    reference: str
    replicated_bytes_per_rank: int
    variants: dict[str, VariantResult]

    @property
    def failures(self) -> list[str]:
        return [name for name, variant in self.variants.items() if not variant.ok]


def run_demo(
    *,
    model: Path | None = None,
    layers: int | None = None,
    tp: int = 2,
    dtype: str = "float32",
    expert_parallel: bool = False,
    use_bridge: bool = True,
    use_reference: bool = True,
    on_progress: OnProgress = lambda _doing, _done: None,
) -> DemoResult:
    """Without `model`, it runs a narrow random checkpoint. Without `use_reference`, it compares with `stock`."""
    Settings.from_env()
    backend: Backend = "gloo" if not use_bridge else "gaudi" if bridge.installed() else "emulator"
    checkpoint = Checkpoint(model, layers=layers) if model else None
    config = checkpoint.config if checkpoint else msgspec.convert(reference.NARROW, ModelConfig)
    config.check_layout(tp, expert_parallel=expert_parallel)
    if checkpoint:
        reference.check_memory(checkpoint, dtype, ranks_on_host=backend != "gaudi", use_reference=use_reference)
    if use_reference or checkpoint is None:
        reference.load_transformers()

    with scratch_folder("demo") as folder:
        if checkpoint is None:
            on_progress("Writing a random checkpoint", 0.05)
            reference.write_random_checkpoint(folder / "model", num_hidden_layers=layers or config.num_hidden_layers)
            checkpoint = Checkpoint(folder / "model")
        draw = random.Random(0)
        job = Job(
            model=str(checkpoint.folder),
            layers=checkpoint.config.num_hidden_layers,
            backend=backend,
            dtype=dtype,
            expert_parallel=expert_parallel,
            prompts=[draw.choices(range(config.vocab_size), k=length) for length in _PROMPT_LENGTHS],
            variants=variants(given_values().get("qk_norm", "adaptive")),
        )
        _run_ranks(job, tp, folder, on_progress)
        reports = [msgspec.json.decode((folder / f"{r}.json").read_bytes(), type=RankReport) for r in range(tp)]
        by_rank = [load_file(folder / f"{rank}.safetensors") for rank in range(tp)]
        logits = {name: torch.stack([saved[name] for saved in by_rank]) for name in job.variants}
        on_progress("Comparing the answers", 0.9)
        expected = logits["stock"][0]
        if use_reference:
            expected = reference.Reference(checkpoint).logits(job.prompts, expected.argmax(dim=-1))
    on_progress("Done", 1)
    return DemoResult(
        model=str(model) if model else None,
        layers=job.layers,
        tp=tp,
        expert_parallel=expert_parallel,
        dtype=dtype,
        backend=backend,
        graphs=reports[0].graphs,
        reference="transformers" if use_reference else "stock",
        replicated_bytes_per_rank=reports[0].replicated_bytes,
        variants={name: judge(name, job, reports, logits[name], expected) for name in job.variants},
    )


def judge(name: str, job: Job, reports: list[RankReport], logits: Tensor, expected: Tensor) -> VariantResult:
    """`logits` holds every rank's answers, [rank, batch, step, vocabulary]. The worst rank counts."""
    tokens = logits.argmax(dim=-1)
    errors = logits - expected
    tokens_equal = bool((tokens == expected.argmax(dim=-1)).all())
    largest = errors.abs().max().item()
    relative = (errors.flatten(1).norm(dim=1).max() / expected.norm()).item()
    if job.dtype == "float32":
        ok = tokens_equal and largest <= reference.FP32_TOLERANCE * max(1, expected.abs().max().item() / 10)
    else:
        ok = relative <= reference.BF16_TOLERANCE
    counts = [report.counts[name] for report in reports]
    return VariantResult(
        qk_norm=job.variants[name].qk_norm,
        launches_per_step=max((count.launches for count in counts if count.launches is not None), default=None),
        collectives_per_step=max(count.collectives for count in counts),
        max_abs_error=largest,
        relative_rms_error=relative,
        tokens=tokens[0].tolist(),
        tokens_equal=tokens_equal,
        ok=ok,
    )


def _run_ranks(job: Job, tp: int, folder: Path, on_progress: OnProgress) -> None:
    (folder / "job.json").write_bytes(msgspec.json.encode(job))
    stages = ["Loading the shards", *(f"Decoding: {name}" for name in job.variants for _ in range(STEPS))]
    progress = folder / "0.progress"
    progress.touch()

    def on_poll() -> None:
        done = progress.stat().st_size
        on_progress(stages[min(done, len(stages) - 1)], 0.15 + 0.75 * done / len(stages))

    defaults = bridge.lazy_collective_flags()
    outcome = launch(
        ["-m", "hpu_tp.checks.demo.rank", str(folder)],
        nproc=tp,
        emulate=job.backend == "emulator",
        env={} if job.backend == "gloo" else {**defaults, "PT_HPU_ENABLE_CACHE_METRICS": "1"},
        timeout=_STALL_SECONDS,
        capture=True,
        on_poll=on_poll,
    )
    if not outcome.ok:
        raise HpuTpError(f"the demo's ranks failed: {outcome.diagnosis}\n{outcome.failed_stderr}".rstrip())
