"""A driver sends each step's inputs to its workers, and stops them with an empty dict.

hpu-tp run --emulate --nproc 2 examples/metadata_broadcast.py
"""

import habana_frameworks.torch  # noqa: F401
import torch
import torch.distributed as dist

import hpu_tp


def main() -> None:
    comm = hpu_tp.Communicator()
    if comm.rank == 0:
        for step in range(2):
            tokens = torch.tensor([5, 6 + step]).to("hpu")
            comm.broadcast_dict({"tokens": tokens, "attention": {"lengths": (3 + step, 4), "bias": None}}, src=0)
        comm.broadcast_dict({}, src=0)
    else:
        while inputs := comm.broadcast_dict(None, src=0):
            print(f"rank {comm.rank} got {inputs['tokens'].cpu().tolist()} and {inputs['attention']}")


if __name__ == "__main__":
    dist.init_process_group("hccl")
    main()
    dist.destroy_process_group()
