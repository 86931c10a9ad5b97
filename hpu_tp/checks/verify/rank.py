"""One rank of the built-in workload: `python -m hpu_tp.checks.verify.rank FOLDER` runs the job in that folder."""

import random
import sys
import time
from pathlib import Path

import msgspec
import psutil
import torch
import torch.distributed as dist
from safetensors.torch import save_file

from hpu_tp import bridge
from hpu_tp.checks.verify.job import MEMORY, Job, result_file
from hpu_tp.collectives.communicator import Communicator
from hpu_tp.models.checkpoint import Checkpoint
from hpu_tp.models.minimax_m2 import ModelOptions
from hpu_tp.models.qk_norm import REPLICATING
from hpu_tp.models.runner import Runner
from hpu_tp.models.shard import Shard

_MEAN_DELAY_SECONDS = 0.002


def main(folder: Path) -> None:
    job = msgspec.json.decode((folder / "job.json").read_bytes(), type=Job)
    bridge.load()
    dist.init_process_group("hccl")
    comm = Communicator()
    runners = _load(job, comm)
    order, delays = random.Random(job.seed), random.Random(f"{job.seed} {comm.rank}")
    for run in range(job.runs):
        results = {}
        for number, batch in order.sample(list(enumerate(job.batches)), len(job.batches)):
            runner = runners[batch.graphs]
            for step in range(len(batch.feed) + 1):
                time.sleep(delays.expovariate(1 / _MEAN_DELAY_SECONDS))
                logits = runner.decode(batch.feed[step - 1]) if step else runner.prefill(batch.prompts)
                results[f"{number} {step}"] = logits.contiguous()
        if job.memory_every and (job.runs - 1 - run) % job.memory_every == 0:
            on_host = psutil.Process().memory_info().rss
            results[MEMORY] = torch.tensor([on_host, torch.get_device_module("hpu").memory_allocated()])
        path = result_file(folder, run, comm.rank)
        save_file(results, path.with_suffix(".draft"))
        path.with_suffix(".draft").rename(path)
    dist.barrier()
    dist.destroy_process_group()


def _load(job: Job, comm: Communicator) -> dict[bool, Runner]:
    """A runner that captures graphs where the bridge can, and one that never does, as a server uses both."""
    shard = Shard(
        Checkpoint(job.model, layers=job.layers),
        comm.rank,
        comm.size,
        device="hpu",
        dtype=getattr(torch, job.dtype),
        expert_parallel=job.expert_parallel,
        full_qk=comm.settings.qk_norm in REPLICATING,
    )
    options = ModelOptions(
        qk_norm=comm.settings.qk_norm,
        qk_norm_tokens=comm.settings.qk_norm_tokens,
        max_batch=max(len(batch.prompts) for batch in job.batches),
        max_length=max(len(prompt) + len(batch.feed) for batch in job.batches for prompt in batch.prompts),
    )
    return {True: Runner(shard, comm, options), False: Runner(shard, comm, options, graphs=False)}


if __name__ == "__main__":
    main(Path(sys.argv[1]))
