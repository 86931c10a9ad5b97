"""A small tensor-parallel model that calls mark_step as the Gaudi runners do. It knows nothing of hpu_tp.

hpu-tp analyze --emulate --nproc 2 examples/stock_layers.py
"""

import habana_frameworks.torch as htorch
import torch
import torch.distributed as dist
from torch import nn


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention = nn.Linear(width, width, bias=False)
        self.experts = nn.Linear(width, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        attended = self.attention(x)
        htorch.core.mark_step()
        dist.all_reduce(attended)
        x = x + attended

        mixed = self.experts(x.flatten(0, 1)).view(x.shape)
        htorch.core.mark_step()
        dist.all_reduce(mixed)
        return torch.tanh(x + mixed)


class Model(nn.Module):
    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(Layer(width) for _ in range(layers)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x * 0.5
        htorch.core.mark_step()
        return self.layers(x)


if __name__ == "__main__":
    dist.init_process_group("hccl")
    torch.manual_seed(dist.get_rank())
    model = htorch.hpu.wrap_in_hpu_graph(Model(layers=4, width=32).to("hpu"))
    with torch.inference_mode():
        for _ in range(4):
            model(torch.randn(2, 3, 32).to("hpu")).cpu()
    dist.destroy_process_group()
