"""`hpu-tp demo`: decodes MiniMax-M2 under each variant on real ranks, and compares the answers with transformers'."""

import random
from collections.abc import Callable, Iterator

import safetensors.torch
import torch
from msgspec import Struct
from torch import Tensor

from hpu_tp import bridge
from hpu_tp.checks import reference
from hpu_tp.checks.built_in import FORK, SAFE_FUSED, UNGUARDED, VARIANTS, BuiltIn, Variant, collectives_of
from hpu_tp.launch.job import Backend, Job, joined_world
from hpu_tp.models.runner import Runner
from hpu_tp.settings import Settings, given_values

STEPS = 6
"""Tokens generated for each prompt: a prefill, a decode step that captures, and replays."""
_PROMPT_LENGTHS = (8, 5)
_STALL_SECONDS = 3600.0  # Long enough to read the real model, or to compile it on a device.


class DemoRequest(Struct, frozen=True):
    model: BuiltIn
    backend: Backend
    prompts: list[list[int]]
    variants: dict[str, Variant]


class Counts(Struct, frozen=True):
    """Of one decode step. Only lazy mode has launches."""

    launches: int | None
    collectives: int


class Decoded(Struct, frozen=True):
    """One rank's result for one variant. `logits` is in the safetensors format."""

    variant: str
    logits: bytes
    counts: Counts
    graphs: bool
    replicated_bytes: int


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
    model: BuiltIn, tp: int, *, use_bridge: bool, use_reference: bool, on_progress: Callable[[str, int, int], None]
) -> DemoResult:
    """Without `use_reference`, it compares with `fork`."""
    qk_norm = given_values().get("qk_norm", "adaptive")
    variants = {name: VARIANTS[name] for name in (FORK, UNGUARDED, SAFE_FUSED)}
    variants |= {f"safe_{qk_norm}": Variant("safe", qk_norm), f"auto_{qk_norm}": Variant("auto", qk_norm)}
    backend: Backend = "gloo" if not use_bridge else "gaudi" if bridge.installed() else "emulator"
    model.check_host(ranks_on_host=backend != "gaudi", use_reference=use_reference)
    checkpoint, draw = model.checkpoint(), random.Random(0)
    prompts = [draw.choices(range(checkpoint.config.vocab_size), k=length) for length in _PROMPT_LENGTHS]
    decoded: dict[str, dict[int, Decoded]] = {}

    def keep(rank: int, report: Decoded) -> None:
        decoded.setdefault(report.variant, {})[rank] = report
        on_progress("Decoding", len(decoded), len(variants))

    on_progress("Decoding", 0, len(variants))
    request = DemoRequest(model, backend, prompts, variants)
    env = {} if backend == "gloo" else {**bridge.lazy_collective_flags(), "PT_HPU_ENABLE_CACHE_METRICS": "1"}
    Job(decode_variants, request, tp, backend == "emulator", env, _STALL_SECONDS).finish(keep)
    on_progress("Comparing the answers", 0, 1)
    expected = _logits(decoded[FORK])[0]
    if use_reference:
        expected = reference.Reference(checkpoint).logits(prompts, expected.argmax(dim=-1))
    return DemoResult(
        model=model.folder,
        layers=model.layers,
        tp=tp,
        expert_parallel=model.expert_parallel,
        dtype=model.dtype,
        backend=backend,
        graphs=decoded[FORK][0].graphs,
        reference="transformers" if use_reference else "fork",
        replicated_bytes_per_rank=decoded[FORK][0].replicated_bytes,
        variants={name: _judge(name, request, by_rank, expected) for name, by_rank in decoded.items()},
    )


def _logits(by_rank: dict[int, Decoded]) -> Tensor:
    """[rank, batch, step, vocabulary]"""
    return torch.stack([safetensors.torch.load(by_rank[rank].logits)["logits"] for rank in sorted(by_rank)])


def _judge(name: str, request: DemoRequest, by_rank: dict[int, Decoded], expected: Tensor) -> VariantResult:
    """The worst rank counts."""
    logits = _logits(by_rank)
    tokens = logits.argmax(dim=-1)
    errors = logits - expected
    tokens_equal = bool((tokens == expected.argmax(dim=-1)).all())
    largest = errors.abs().max().item()
    relative = (errors.flatten(1).norm(dim=1).max() / expected.norm()).item()
    if request.model.dtype == "float32":
        ok = tokens_equal and largest <= reference.FP32_TOLERANCE * max(1, expected.abs().max().item() / 10)
    else:
        ok = relative <= reference.BF16_TOLERANCE
    counts = [decoded.counts for decoded in by_rank.values()]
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


def decode_variants(request: DemoRequest) -> Iterator[Decoded]:
    """What each rank does."""
    settings, prompts, text = Settings.from_env(), request.prompts, None
    with joined_world(request.backend):
        shard = request.model.shard("cpu" if request.backend == "gloo" else "hpu")
        for name, variant in request.variants.items():
            options = variant.options(settings, max_batch=len(prompts), max_length=max(map(len, prompts)) + STEPS)
            runner = Runner(shard, variant.collectives(settings), options)
            logits, counts = measure(runner, prompts, text)
            if text is None:  # All variants continue the first one's text, to stay comparable after a near tie.
                text = logits.argmax(dim=-1)
            saved = safetensors.torch.save({"logits": logits})
            yield Decoded(name, saved, counts, runner.graphs, shard.replicated_bytes)


def measure(runner: Runner, prompts: list[list[int]], text: Tensor | None = None) -> tuple[Tensor, Counts]:
    """The logits of STEPS tokens, [batch, step, vocabulary], and what one decode step takes.

    It feeds back `text`, [batch, step], or else its own greedy tokens.
    """
    history = [runner.prefill(prompts)]

    def advance() -> None:
        tokens = history[-1].argmax(dim=-1) if text is None else text[:, len(history) - 1]
        history.append(runner.decode(tokens.tolist()))

    # Python sees a graph's collectives only in the first decode step, which captures it. The later ones replay it.
    collectives = collectives_of(advance)
    lazy = bridge.state() in (bridge.State.LAZY, bridge.State.LAZY_COLLECTIVES)
    launches = []
    while len(history) < STEPS:
        before = bridge.launches() if lazy else 0
        advance()
        if lazy:
            launches.append(bridge.launches() - before)
    return torch.stack(history, dim=1), Counts(max(launches, default=None), collectives)
