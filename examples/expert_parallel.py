"""MiniMax-M2 with data-parallel attention and expert-parallel MoE, under both ways to dispatch.

hpu-tp run --emulate --nproc 2 examples/expert_parallel.py CHECKPOINT_FOLDER [TP_SIZE]
"""

import argparse

import habana_frameworks.torch  # noqa: F401
import torch.distributed as dist

from hpu_tp.models.data_parallel import DataParallelRunner, Grid


def main(folder: str, tp_size: int) -> None:
    grid = Grid.of_world(tp_size)
    for dispatch in ("all_gather", "all_to_all"):
        runner = DataParallelRunner.load(folder, grid, dispatch=dispatch)
        tokens = runner.generate([[1, 2, 3], [4, 5]], steps=3).tokens
        if dist.get_rank() == 0:
            print(f"{dispatch}: {tokens.tolist()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint_folder")
    parser.add_argument("tp_size", type=int, nargs="?", default=1)
    arguments = parser.parse_args()
    dist.init_process_group("hccl")
    main(arguments.checkpoint_folder, arguments.tp_size)
    dist.destroy_process_group()
