"""Decodes MiniMax-M2 under each variant on real ranks, and compares the answers with transformers'."""

import random
from collections.abc import Callable
from pathlib import Path

import msgspec
import safetensors.torch
import torch
from msgspec import Struct
from torch import Tensor

from hpu_tp import bridge
from hpu_tp.checks import reference
from hpu_tp.checks.demo.rank import Decoded, DemoRequest, decode_variants
from hpu_tp.checks.variants import SAFE_FUSED, STOCK, UNGUARDED, VARIANTS, Variant
from hpu_tp.launch.job import Backend, Job
from hpu_tp.launch.scratch import scratch_folder
from hpu_tp.models.checkpoint import Checkpoint
from hpu_tp.models.config import ModelConfig
from hpu_tp.settings import QkNorm, Settings, given_values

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
        request = DemoRequest(
            model=str(checkpoint.folder),
            layers=checkpoint.config.num_hidden_layers,
            backend=backend,
            dtype=dtype,
            expert_parallel=expert_parallel,
            prompts=[draw.choices(range(config.vocab_size), k=length) for length in _PROMPT_LENGTHS],
            variants=_variants(given_values().get("qk_norm", "adaptive")),
        )
        decoded = _run_ranks(request, tp, on_progress)
        on_progress("Comparing the answers", 0.9)
        expected = _logits(decoded[STOCK])[0]
        if use_reference:
            expected = reference.Reference(checkpoint).logits(request.prompts, expected.argmax(dim=-1))
    on_progress("Done", 1)
    return DemoResult(
        model=str(model) if model else None,
        layers=request.layers,
        tp=tp,
        expert_parallel=expert_parallel,
        dtype=dtype,
        backend=backend,
        graphs=decoded[STOCK][0].graphs,
        reference="transformers" if use_reference else "stock",
        replicated_bytes_per_rank=decoded[STOCK][0].replicated_bytes,
        variants={name: judge(name, request, by_rank, expected) for name, by_rank in decoded.items()},
    )


def _variants(qk_norm: QkNorm) -> dict[str, Variant]:
    fixed = {name: VARIANTS[name] for name in (STOCK, UNGUARDED, SAFE_FUSED)}
    return fixed | {f"safe_{qk_norm}": Variant("safe", qk_norm), f"auto_{qk_norm}": Variant("auto", qk_norm)}


def _logits(by_rank: list[Decoded]) -> Tensor:
    """[rank, batch, step, vocabulary]"""
    return torch.stack([safetensors.torch.load(decoded.logits)["logits"] for decoded in by_rank])


def judge(name: str, request: DemoRequest, by_rank: list[Decoded], expected: Tensor) -> VariantResult:
    """The worst rank counts."""
    logits = _logits(by_rank)
    tokens = logits.argmax(dim=-1)
    errors = logits - expected
    tokens_equal = bool((tokens == expected.argmax(dim=-1)).all())
    largest = errors.abs().max().item()
    relative = (errors.flatten(1).norm(dim=1).max() / expected.norm()).item()
    if request.dtype == "float32":
        ok = tokens_equal and largest <= reference.FP32_TOLERANCE * max(1, expected.abs().max().item() / 10)
    else:
        ok = relative <= reference.BF16_TOLERANCE
    counts = [decoded.counts for decoded in by_rank]
    return VariantResult(
        qk_norm=request.variants[name].qk_norm,
        launches_per_step=max((count.launches for count in counts if count.launches is not None), default=None),
        collectives_per_step=max(count.collectives for count in counts),
        max_abs_error=largest,
        relative_rms_error=relative,
        tokens=tokens[0].tolist(),
        tokens_equal=tokens_equal,
        ok=ok,
    )


def _run_ranks(request: DemoRequest, tp: int, on_progress: OnProgress) -> dict[str, list[Decoded]]:
    by_rank: list[list[Decoded]] = [[] for _ in range(tp)]
    names = list(request.variants)

    def show_progress() -> None:
        done = len(by_rank[0])
        on_progress(f"Decoding: {names[min(done, len(names) - 1)]}", 0.15 + 0.75 * done / len(names))

    def keep(rank: int, decoded: Decoded) -> None:
        by_rank[rank].append(decoded)
        show_progress()

    show_progress()
    env = {} if request.backend == "gloo" else {**bridge.lazy_collective_flags(), "PT_HPU_ENABLE_CACHE_METRICS": "1"}
    Job(decode_variants, request, tp, request.backend == "emulator", env, _STALL_SECONDS).finish(keep)
    return {name: [reports[index] for reports in by_rank] for index, name in enumerate(names)}
