"""A subclass of whichever device communicator the platform would have used."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from hpu_tp import bridge
from hpu_tp.collectives.communicator import Communicator
from hpu_tp.integrations import extension
from hpu_tp.integrations.vllm.hook_points import DeclinedError, find, require_parameters
from hpu_tp.integrations.vllm.parts import Part
from hpu_tp.settings import Settings

# Running totals for the profiler. Replays and compiled code run no Python, so they add nothing.
counters = {"hpu_tp_collectives_issued": 0, "hpu_tp_bytes_issued": 0}
_refusals: list[str] = []


class HpuTpCommunicator:
    """Comes before the platform's class, which keeps every method that is not here.

    To take over another method, add it here with vLLM's own signature: `subclass_of` checks that they agree.
    """

    settings: Settings
    platform_class: type
    device_group: torch.distributed.ProcessGroup

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if hasattr(self, "device_group"):
            self.hpu_tp = Communicator(self.device_group, self.settings)
        else:
            _refusals.append(f"{self.platform_class.__name__} has no device_group")
            self.__class__ = self.platform_class

    def all_reduce(self, input_: Tensor) -> Tensor:
        _count(input_)
        return self.hpu_tp.all_reduce_donated(input_)

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        _count(input_)
        return self.hpu_tp.all_gather(input_, dim)

    def gather(self, input_: Tensor, dst: int = 0, dim: int = -1) -> Tensor | None:
        """The fork's V0 engine collects its logits here. V1's all-gather replaces the bridge's receive per rank."""
        gathered = self.all_gather(input_, dim)
        return gathered if self.hpu_tp.rank == dst else None


def _count(operand: Tensor) -> None:
    if not is_compiling():  # Dynamo would guard on the totals, and compile again at each step.
        counters["hpu_tp_collectives_issued"] += 1
        counters["hpu_tp_bytes_issued"] += operand.nbytes


class Collectives(Part):
    name = "collectives"

    @classmethod
    def at_plugin_load(cls, settings: Settings) -> None:
        platform_choice = find("vllm.platforms", "current_platform.get_device_communicator_cls")
        # Resolved when the first group is made: the platform's class imports its worker, which is too early here.
        platform: Any = type(find("vllm.platforms", "current_platform"))
        platform.get_device_communicator_cls = staticmethod(lambda: _published(platform_choice(), settings))

    def before_weights(self) -> None:
        if find("vllm.distributed", "get_world_group")().world_size == 1:
            raise DeclinedError("one rank has no collectives")
        if communicator := of_tensor_parallel_group():
            extension.add_counters(counters)
            if self.settings.wire == "bf16":
                _narrow_hidden_states(communicator, self.vllm_config.model_config.get_hidden_size())
        elif _refusals:
            raise DeclinedError(_refusals[0])
        elif find("vllm.distributed", "get_tp_group")().world_size > 1:
            raise DeclinedError("vLLM did not ask the platform for a communicator")

    def describe(self) -> str:
        if (communicator := of_tensor_parallel_group()) is None:
            return "It serves the other groups, since the model is not tensor-parallel."
        sentences = [f"It replaces those of {communicator.platform_class.__name__}."]
        if bridge.state() is bridge.State.LAZY_COLLECTIVES:
            sentences.append("An all-reduce of a view takes one launch less.")
        if self.settings.wire == "bf16":
            sentences.append("Hidden states that would be summed as fp32 are rounded to bf16 first.")
        if chunking := extension.row_parallel_chunking():
            chunks, tokens = chunking
            sentences.append(f"From {tokens} tokens on, VLLM_ROW_PARALLEL_CHUNKS={chunks} keeps its own all-reduces.")
        return " ".join(sentences)


@functools.cache
def _published(platform_path: str, settings: Settings) -> str:
    """vLLM asks for a dotted name and imports it, so the subclass must be a name in this module."""
    module, _, name = platform_path.rpartition(".")
    try:
        subclass = subclass_of(find(module, name), settings)
    except DeclinedError as error:
        _refusals.append(str(error))
        return platform_path
    globals()[subclass.__name__] = subclass
    return f"{__name__}.{subclass.__name__}"


def subclass_of(platform_class: type, settings: Settings) -> type:
    for name, method in vars(HpuTpCommunicator).items():
        if inspect.isfunction(method) and not name.startswith("_"):
            if not hasattr(platform_class, name):
                raise DeclinedError(f"{platform_class.__name__} has no {name}")
            require_parameters(getattr(platform_class, name), *inspect.signature(method).parameters)
    attributes = {"settings": settings, "platform_class": platform_class, "__module__": __name__}
    return type(f"HpuTp{platform_class.__name__}", (HpuTpCommunicator, platform_class), attributes)


def of_tensor_parallel_group() -> HpuTpCommunicator | None:
    """None on a single rank, in `off`, and where the platform's own class stayed."""
    found = getattr(find("vllm.distributed", "get_tp_group")(), "device_communicator", None)
    return found if isinstance(found, HpuTpCommunicator) else None


def _narrow_hidden_states(communicator: HpuTpCommunicator, hidden_size: int) -> None:
    """vLLM sends hidden states and norm variances through one call. A variance has one column for each norm."""
    activations: Any = communicator.hpu_tp.activations
    all_reduce = communicator.all_reduce

    def all_reduce_narrowly(input_: Tensor) -> Tensor:
        if input_.dim() < 2 or input_.shape[-1] != hidden_size:
            return all_reduce(input_)
        return all_reduce(activations.summand(input_)).to(input_.dtype)

    vars(communicator)["all_reduce"] = all_reduce_narrowly
