"""Overlaps an all-to-all between replicas with an all-gather inside each.

hpu-tp run --emulate --nproc 4 examples/crossing_groups.py
"""

import habana_frameworks.torch  # noqa: F401
import torch
import torch.distributed as dist

from hpu_tp.models.data_parallel import Grid


def main() -> None:
    tp, replicas = Grid.of_world(tp_size=2)
    torch.manual_seed(dist.get_rank())
    x = torch.randn(replicas.size, 9, 8, dtype=torch.bfloat16).to("hpu")  # [replica, token, channel]

    overlapped = replicas.all_to_all_then_all_gather(x, tp, dim=1, chunks=4)
    serial = tp.all_gather(replicas.all_to_all(x), dim=1)
    same = torch.equal(overlapped.cpu(), serial.cpu())
    if dist.get_rank() == 0:
        print(f"{list(overlapped.shape)} {overlapped.dtype}, equal to the serial form: {same}")


if __name__ == "__main__":
    dist.init_process_group("hccl")
    main()
    dist.destroy_process_group()
