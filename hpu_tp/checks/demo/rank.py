"""What each rank of the demo does."""

from collections.abc import Iterator

import safetensors.torch
import torch
import torch.distributed as dist
from msgspec import Struct
from torch import Tensor

from hpu_tp import bridge
from hpu_tp.checks.variants import Variant, collectives_of
from hpu_tp.launch.job import Backend, joined_world
from hpu_tp.models.checkpoint import Checkpoint
from hpu_tp.models.minimax_m2 import ModelOptions
from hpu_tp.models.runner import Runner
from hpu_tp.models.shard import Shard
from hpu_tp.settings import Settings

STEPS = 6
"""Tokens generated for each prompt: a prefill, a decode step that captures, and replays."""


class DemoRequest(Struct, frozen=True, kw_only=True):
    model: str
    layers: int
    backend: Backend
    dtype: str
    expert_parallel: bool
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


def measure(runner: Runner, prompts: list[list[int]], text: Tensor | None = None) -> tuple[Tensor, Counts]:
    """The logits of STEPS tokens, [batch, step, vocabulary], and what one decode step takes.

    It feeds back `text`, [batch, step], or else its own greedy tokens.
    """
    history: list[Tensor] = []

    def advance() -> None:
        if history:
            tokens = history[-1].argmax(dim=-1) if text is None else text[:, len(history) - 1]
            history.append(runner.decode(tokens.tolist()))
        else:
            history.append(runner.prefill(prompts))

    advance()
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


def decode_variants(request: DemoRequest) -> Iterator[Decoded]:
    settings = Settings.from_env()
    with joined_world(request.backend):
        shard = Shard(
            Checkpoint(request.model, layers=request.layers),
            dist.get_rank(),
            dist.get_world_size(),
            device="cpu" if request.backend == "gloo" else "hpu",
            dtype=getattr(torch, request.dtype),
            expert_parallel=request.expert_parallel,
            full_qk=True,
        )
        text = None
        for name, variant in request.variants.items():
            options = ModelOptions(
                qk_norm=variant.qk_norm,
                qk_norm_tokens=settings.qk_norm_tokens,
                max_batch=len(request.prompts),
                max_length=max(map(len, request.prompts)) + STEPS,
            )
            runner = Runner(shard, variant.collectives(settings), options)
            logits, counts = measure(runner, request.prompts, text)
            if text is None:  # All variants continue the first one's text, to stay comparable after a near tie.
                text = logits.argmax(dim=-1)
            saved = safetensors.torch.save({"logits": logits})
            yield Decoded(name, saved, counts, runner.graphs, shard.replicated_bytes)
