"""MiniMax-M2 with data-parallel attention and expert-parallel MoE, under both ways to dispatch.

hpu-tp run --emulate --nproc 2 examples/expert_parallel.py CHECKPOINT_FOLDER [TP_SIZE]
"""

import sys

import habana_frameworks.torch  # noqa: F401
import torch.distributed as dist

from hpu_tp.models.data_parallel import DataParallelRunner, Grid


def main(folder: str, tp_size: str = "1") -> None:
    grid = Grid.of_world(int(tp_size))
    for dispatch in ("all_gather", "all_to_all"):
        runner = DataParallelRunner.load(folder, grid, dispatch=dispatch)
        tokens = runner.generate([[1, 2, 3], [4, 5]], steps=3).tokens
        if dist.get_rank() == 0:
            print(f"{dispatch}: {tokens.tolist()}")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    dist.init_process_group("hccl")
    main(*sys.argv[1:])
    dist.destroy_process_group()
