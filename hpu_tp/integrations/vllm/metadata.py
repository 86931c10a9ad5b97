"""vLLM's `broadcast_tensor_dict`, with one device broadcast for each dtype instead of each tensor."""

import functools
import pickle
from collections.abc import Callable
from typing import Any

from hpu_tp.collectives.metadata_format import ObjectCodec
from hpu_tp.integrations.vllm.communicator import HpuTpCommunicator
from hpu_tp.integrations.vllm.hook_points import find, require_parameters

# vLLM sends its own classes (LoRA requests and mappings, enums, multimodal inputs), and itself pickles them.
_PICKLE = ObjectCodec(pickle.dumps, pickle.loads)


class _OwnChannel:
    """vLLM's shared-memory queue where the group has one, and otherwise its gloo group."""

    def __init__(self, coordinator: Any) -> None:
        self._coordinator = coordinator

    def send(self, message: bytes, src: int) -> None:
        self._coordinator.broadcast_object(message, src)

    def receive(self, src: int) -> bytes:
        return self._coordinator.broadcast_object(None, src)


def find_broadcast() -> Callable[..., Any]:
    stock = find("vllm.distributed.parallel_state", "GroupCoordinator.broadcast_tensor_dict")
    require_parameters(stock, "self", "tensor_dict", "src", "group", "metadata_group")
    return stock


def install(stock: Callable[..., Any]) -> None:
    @functools.wraps(stock)
    def broadcast_tensor_dict(
        self: Any, tensor_dict: Any = None, src: int = 0, group: Any = None, metadata_group: Any = None
    ) -> Any:
        communicator = getattr(self, "device_communicator", None)
        if not isinstance(communicator, HpuTpCommunicator):  # The world group, and groups of one rank.
            return stock(self, tensor_dict, src, group, metadata_group)
        route = None if communicator.settings.broadcast else _OwnChannel(self)
        return communicator.hpu_tp.broadcast_dict(tensor_dict, src, objects=_PICKLE, route=route)

    find("vllm.distributed.parallel_state", "GroupCoordinator").broadcast_tensor_dict = broadcast_tensor_dict
