"""Trains with a sharded optimizer, whose parameter broadcast overlaps the next forward pass.

hpu-tp run --emulate --nproc 2 examples/sharded_training.py
"""

import habana_frameworks.torch  # noqa: F401
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import hpu_tp


def train(comm: hpu_tp.Communicator, overlap: bool) -> list[torch.Tensor]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1)).to("hpu")
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.01, momentum=0.9)
    if overlap:
        hpu_tp.ParameterBroadcast.after_steps_of(optimizer, model)

    torch.manual_seed(1 + comm.rank)
    for _ in range(20):
        optimizer.zero_grad()
        model(torch.randn(4, 8).to("hpu")).pow(2).mean().backward()
        sums = comm.all_reduce_many([parameter.grad for parameter in model.parameters()])
        for parameter, total in zip(model.parameters(), sums, strict=True):
            parameter.grad = total / comm.size
        optimizer.step()
    return [value.cpu() for value in model.state_dict().values()]


def main() -> None:
    comm = hpu_tp.Communicator()
    same = all(map(torch.equal, train(comm, overlap=True), train(comm, overlap=False)))
    if comm.rank == 0:
        print(f"20 steps, equal to the blocking form: {same}")


if __name__ == "__main__":
    dist.init_process_group("hccl")
    main()
    dist.destroy_process_group()
