"""Loads one of the three process groups, and registers it as "hccl"."""

import importlib
import os

import torch

from hpu_tp.emulator.device import DEVICE

_GROUP = "_hccl_lazy_C" if DEVICE.flags.lazy_collectives else "_hccl_C" if DEVICE.flags.lazy_mode else "_hccl_eager_C"
ProcessGroupHCCL = importlib.import_module(f"habana_frameworks.torch.distributed.{_GROUP}").ProcessGroupHCCL
torch.distributed.Backend.register_backend("hccl", ProcessGroupHCCL, devices=["hpu"])


def initialize_distributed_hpu(
    world_size: int | None = None, rank: int | None = None, local_rank: int | None = None
) -> tuple[int, int, int]:
    if None not in (world_size, rank, local_rank):
        os.environ.update(WORLD_SIZE=str(world_size), RANK=str(rank), LOCAL_RANK=str(local_rank))
    return int(os.getenv("WORLD_SIZE", "1")), int(os.getenv("RANK", "-1")), int(os.getenv("LOCAL_RANK", "-1"))
