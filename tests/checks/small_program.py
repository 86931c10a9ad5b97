"""A user's program: two all-reduces in a step. It prints its result, and saves it if given a file."""

import sys
import time

import habana_frameworks.torch  # noqa: F401
import numpy
import torch
import torch.distributed as dist

import hpu_tp

dist.init_process_group("hccl")
comm = hpu_tp.Communicator()
x = torch.linspace(-1, 2 + comm.rank, 8).to("hpu")
with hpu_tp.step():
    for _ in range(2):
        x = comm.all_reduce(x * (0.3 + 0.2 * comm.rank))
result = x.cpu().numpy()
sys.stdout.write(f"rank {comm.rank} has {result.tolist()}\nit took {time.perf_counter() % 0.01:.9f} s\n")
if comm.rank == 0 and sys.argv[1:]:
    numpy.save(sys.argv[1], result)
dist.barrier()
