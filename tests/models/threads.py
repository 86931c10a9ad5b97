"""Ranks as threads of this process, which start at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch


class ThreadRank:
    def __init__(self, rank, slots, barrier):
        self.rank, self.size, self.slots, self.barrier, self.collectives = rank, len(slots), slots, barrier, 0

    def all_reduce(self, x):
        return sum(self._exchange(x))

    def all_gather(self, x, dim=-1):
        return torch.cat(self._exchange(x), dim)

    def _exchange(self, x):
        self.collectives += 1
        self.slots[self.rank] = x
        self.barrier.wait()
        everyone = list(self.slots)
        self.barrier.wait()
        return everyone


def on_threads(function, size):
    """Each rank's `function(comm)`."""
    slots, barrier = [None] * size, threading.Barrier(size, timeout=120)
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(function, [ThreadRank(rank, slots, barrier) for rank in range(size)]))
