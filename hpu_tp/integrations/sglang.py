"""A replacement for SGLang's `HpuCommunicator`, with the same interface."""

import torch
import torch.distributed as dist

from hpu_tp import bridge
from hpu_tp.collectives.communicator import Communicator


class HpuCommunicator:
    """SGLang makes one for each group on every platform, and uses it unless it is `disabled`."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.world_size = dist.get_world_size(group)
        self.disabled = bridge.state() is bridge.State.ABSENT
        if not self.disabled:
            self._communicator = Communicator(group)

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """In place, as SGLang's is."""
        return self._communicator.all_reduce_(x)

    def all_gather(self, x: torch.Tensor, dim: int = -1) -> torch.Tensor:
        return self._communicator.all_gather(x, dim)
