"""A subclass of whichever device communicator the platform would have used."""

import functools
import inspect
from typing import Any

import torch
from torch.compiler import is_compiling

from hpu_tp.collectives.communicator import Communicator
from hpu_tp.integrations.vllm.hook_points import find, moved, require_parameters
from hpu_tp.settings import Settings

# Running totals for the profiler. Replays and compiled code run no Python, so they add nothing.
counters = {"hpu_tp_collectives_issued": 0, "hpu_tp_bytes_issued": 0}


class HpuTpCommunicator:
    """Comes before the platform's class, which keeps every method that is not here.

    To take over another method, add it here with vLLM's own signature: `subclass_of` checks that they agree.
    """

    settings: Settings
    platform_class: type
    device_group: torch.distributed.ProcessGroup

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not hasattr(self, "device_group"):
            raise moved(f"{self.platform_class.__name__} has no device_group")
        self.hpu_tp = Communicator(self.device_group, self.settings)

    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        _count(input_)
        return self.hpu_tp.all_reduce(input_)

    def all_gather(self, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
        _count(input_)
        return self.hpu_tp.all_gather(input_, dim)

    def gather(self, input_: torch.Tensor, dst: int = 0, dim: int = -1) -> torch.Tensor | None:
        """The fork's V0 engine collects its logits here. V1's all-gather replaces the bridge's receive per rank."""
        gathered = self.all_gather(input_, dim)
        return gathered if self.hpu_tp.rank == dst else None


def _count(operand: torch.Tensor) -> None:
    if not is_compiling():  # Dynamo would guard on the totals, and compile again at each step.
        counters["hpu_tp_collectives_issued"] += 1
        counters["hpu_tp_bytes_issued"] += operand.nbytes


def install(platform: Any, settings: Settings) -> None:
    platform_choice = platform.get_device_communicator_cls
    # Resolved when the first group is made: the platform's class imports its worker, which is too early here.
    platform.get_device_communicator_cls = staticmethod(lambda: _published(platform_choice(), settings))


@functools.cache
def _published(platform_path: str, settings: Settings) -> str:
    """vLLM asks for a dotted name and imports it, so the subclass must be a name in this module."""
    module, _, name = platform_path.rpartition(".")
    subclass = subclass_of(find(module, name), settings)
    globals()[subclass.__name__] = subclass
    return f"{__name__}.{subclass.__name__}"


def subclass_of(platform_class: type, settings: Settings) -> type:
    for name, method in vars(HpuTpCommunicator).items():
        if inspect.isfunction(method) and not name.startswith("_"):
            if not hasattr(platform_class, name):
                raise moved(f"{platform_class.__name__} has no {name}")
            require_parameters(getattr(platform_class, name), *inspect.signature(method).parameters)
    attributes = {"settings": settings, "platform_class": platform_class, "__module__": __name__}
    return type(f"HpuTp{platform_class.__name__}", (HpuTpCommunicator, platform_class), attributes)


def of_tensor_parallel_group() -> HpuTpCommunicator | None:
    """None on a single rank. Fails if vLLM made the group without asking the platform."""
    group = find("vllm.distributed", "get_tp_group")()
    if group.world_size == 1:
        return None
    found = getattr(group, "device_communicator", None)
    if not isinstance(found, HpuTpCommunicator):
        raise moved(f"the tensor-parallel group uses {type(found).__name__}, not the class that the platform named")
    return found
