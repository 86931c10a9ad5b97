"""Times the Python in one all-reduce, on torch's `fake` backend: python benchmarks/call_overhead.py"""

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import hpu_tp

ROUNDS, CALLS = 41, 2000
TARGET = 0.8  # For all_reduce_, as a share of dist.all_reduce's time.


def microseconds(call: Callable[[torch.Tensor], object], x: torch.Tensor) -> float:
    start = time.thread_time()
    for _ in range(CALLS):
        call(x)
    return (time.thread_time() - start) / CALLS * 1e6


@torch.inference_mode()
def main() -> None:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    comm, x = hpu_tp.Communicator(settings=hpu_tp.Settings()), torch.zeros(1, 3072, dtype=torch.bfloat16)
    calls = {"dist.all_reduce": dist.all_reduce}
    calls |= {name: getattr(comm, name) for name in ("all_reduce_", "all_reduce_donated", "all_reduce")}
    rounds = [{name: microseconds(call, x) for name, call in calls.items()} for _ in range(ROUNDS)]
    print(f"CPU time of one call, and its share of dist.all_reduce's: medians of {ROUNDS} interleaved rounds.")
    for name in calls:
        share = statistics.median(times[name] / times["dist.all_reduce"] for times in rounds)
        verdict = f"  target {TARGET}: {'met' if share <= TARGET else 'MISSED'}" if name == "all_reduce_" else ""
        print(f"{name:20}{statistics.median(times[name] for times in rounds):6.2f} us{share:7.2f}{verdict}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
