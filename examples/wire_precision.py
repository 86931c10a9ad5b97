"""Sums fp32 activations as bf16, and a norm variance exactly.

hpu-tp run --emulate --nproc 2 examples/wire_precision.py
"""

import habana_frameworks.torch  # noqa: F401
import torch
import torch.distributed as dist

import hpu_tp


def main() -> None:
    comm = hpu_tp.Communicator(settings=hpu_tp.Settings(wire="bf16"))  # Or export HPU_TP_WIRE=bf16.
    hidden = torch.randn(8, 64).to("hpu")
    with hpu_tp.analyze() as analysis:
        comm.all_reduce(hidden.pow(2).mean(dim=-1, keepdim=True))
        comm.activations.all_reduce(hidden)
    if comm.rank == 0:
        print(*sorted(f"{row.wire_bytes} bytes as {row.wire_dtype}" for row in analysis.report().collectives), sep="\n")


if __name__ == "__main__":
    dist.init_process_group("hccl")
    main()
    dist.destroy_process_group()
