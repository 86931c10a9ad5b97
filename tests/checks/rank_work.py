"""What the ranks of the hang tests do when nothing is wrong."""

import time

import torch
import torch.distributed as dist


def burn(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


class Reduce(torch.nn.Module):
    def forward(self, x):
        y = x * 2
        dist.all_reduce(y)
        return y + 1
