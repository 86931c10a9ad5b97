"""One rank of the demo: `python -m hpu_tp.checks.demo.rank FOLDER` runs the job in that folder."""

import sys
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor

from hpu_tp import bridge
from hpu_tp.checks.counting import collectives_of
from hpu_tp.checks.demo.job import STEPS, Counts, Job, RankReport, Variant
from hpu_tp.collectives.communicator import Communicator
from hpu_tp.collectives.stock import Stock
from hpu_tp.models.checkpoint import Checkpoint
from hpu_tp.models.minimax_m2 import Collectives, ModelOptions
from hpu_tp.models.runner import Runner
from hpu_tp.models.shard import Shard
from hpu_tp.settings import Settings


def collectives_for(variant: Variant, settings: Settings) -> Collectives:
    if variant.calls in ("stock", "unguarded"):
        return Stock(None, mark=variant.calls == "stock")
    plan = settings.plan if variant.calls == "auto" else None
    return Communicator(None, msgspec.structs.replace(settings, mode=variant.calls, qk_norm=variant.qk_norm, plan=plan))


def measure(
    runner: Runner, prompts: list[list[int]], text: Tensor | None = None, on_step: Callable[[], object] = lambda: None
) -> tuple[Tensor, Counts]:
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
        on_step()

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


def main(folder: Path) -> None:
    job = msgspec.json.decode((folder / "job.json").read_bytes(), type=Job)
    settings = Settings.from_env()
    if job.backend != "gloo":
        bridge.load()
    dist.init_process_group("gloo" if job.backend == "gloo" else "hccl")
    rank = dist.get_rank()
    with (folder / f"{rank}.progress").open("wb", buffering=0) as progress:
        shard = Shard(
            Checkpoint(job.model, layers=job.layers),
            rank,
            dist.get_world_size(),
            device="cpu" if job.backend == "gloo" else "hpu",
            dtype=getattr(torch, job.dtype),
            expert_parallel=job.expert_parallel,
            full_qk=True,
        )
        progress.write(b".")
        logits: dict[str, Tensor] = {}
        counts: dict[str, Counts] = {}
        for name, variant in job.variants.items():
            options = ModelOptions(
                qk_norm=variant.qk_norm,
                qk_norm_tokens=settings.qk_norm_tokens,
                max_batch=len(job.prompts),
                max_length=max(map(len, job.prompts)) + STEPS,
            )
            runner = Runner(shard, collectives_for(variant, settings), options)
            # All variants continue stock's text, so that their logits stay comparable after a near tie.
            text = logits["stock"].argmax(dim=-1) if logits else None
            logits[name], counts[name] = measure(runner, job.prompts, text, lambda: progress.write(b"."))
    save_file(logits, folder / f"{rank}.safetensors")
    report = RankReport(counts, runner.graphs, shard.replicated_bytes)
    (folder / f"{rank}.json").write_bytes(msgspec.json.encode(report))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
