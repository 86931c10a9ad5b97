"""One rank of the benchmark: `python -m hpu_tp.checks.bench.rank FOLDER` runs the job in that folder."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import torch.distributed as dist

from hpu_tp import bridge
from hpu_tp.checks.bench import rank_batches, rank_counts, rank_overheads, rank_steps
from hpu_tp.checks.bench.job import Job, RankReport, Samples
from hpu_tp.errors import InputError
from hpu_tp.plans.probe_file import is_emulated
from hpu_tp.tracing.recorder import current_stack
from hpu_tp.watchdog import watch as watchdog

MEASURES: dict[str, Callable[[Job], Samples]] = {
    "minimax": rank_counts.minimax,
    "patterns": rank_counts.patterns,
    "steps": rank_steps.steps,
    "warm_up": rank_steps.warm_up,
    "depth": rank_steps.depth,
    "calls": rank_overheads.calls,
    "tracing": rank_overheads.tracing,
    "emulator": rank_overheads.emulator,
    "batches": rank_batches.batches,
}


def measure(job: Job) -> RankReport:
    return RankReport(MEASURES[job.measure](job), is_emulated(current_stack()))


def _join_world(job: Job) -> None:
    if job.backend != "gloo":
        bridge.load()
        if bridge.state() is not bridge.State.LAZY_COLLECTIVES:
            raise InputError("this figure needs HPU graphs: set PT_HPU_LAZY_MODE=1 PT_HPU_ENABLE_LAZY_COLLECTIVES=true")
        dist.init_process_group("hccl")
    elif job.batch_scheduling:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(_join_with_batch_threads).result()
    else:
        dist.init_process_group("gloo")


def _join_with_batch_threads() -> None:
    """gloo's threads inherit the policy, and then never preempt a thread whose lock they would spin on."""
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group("gloo")


def main(folder: Path) -> None:
    job = msgspec.json.decode((folder / "job.json").read_bytes(), type=Job)
    watchdog.record_nothing()
    _join_world(job)
    (folder / f"{dist.get_rank()}.json").write_bytes(msgspec.json.encode(measure(job)))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
