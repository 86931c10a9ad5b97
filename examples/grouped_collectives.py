"""Gathers and sums independent tensors of mixed dtypes, in one launch each.

hpu-tp run --emulate --nproc 2 examples/grouped_collectives.py
"""

import habana_frameworks.torch  # noqa: F401
import torch
import torch.distributed as dist

import hpu_tp


def main() -> None:
    comm = hpu_tp.Communicator()
    tokens = torch.full((2, 4), comm.rank + 1.0, dtype=torch.bfloat16).to("hpu")
    ids = torch.tensor([[comm.rank], [7]]).to("hpu")

    all_tokens, all_ids = comm.all_gather_many([tokens, ids], dim=0)
    token_sum, id_sum = comm.all_reduce_many([tokens, ids])
    lines = [
        f"gathered {all_tokens.cpu()[:, 0].tolist()} and {all_ids.cpu().flatten().tolist()}",
        f"summed {token_sum.cpu()[:, 0].tolist()} and {id_sum.cpu().flatten().tolist()}",
    ]
    if comm.rank == 0:
        print(*lines, sep="\n")


if __name__ == "__main__":
    dist.init_process_group("hccl")
    main()
    dist.destroy_process_group()
