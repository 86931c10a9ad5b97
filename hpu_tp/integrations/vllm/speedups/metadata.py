"""vLLM's `broadcast_tensor_dict`, with one device broadcast for each dtype instead of each tensor."""

import functools
import pickle
from collections.abc import Callable
from typing import Any

from hpu_tp.collectives.metadata_format import ObjectCodec
from hpu_tp.integrations.vllm.communicator import HpuTpCommunicator
from hpu_tp.integrations.vllm.hook_points import DeclinedError, find, require_parameters
from hpu_tp.integrations.vllm.parts import Part, on_all_ranks

_GROUPS = "vllm.distributed.parallel_state"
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


class PackedBroadcast(Part):
    name = "packed_broadcast"

    def before_weights(self) -> None:
        if find(_GROUPS, "get_world_group")().world_size == 1:
            raise DeclinedError("one rank broadcasts nothing")
        with on_all_ranks():
            stock = find(_GROUPS, "GroupCoordinator.broadcast_tensor_dict")
            require_parameters(stock, "self", "tensor_dict", "src", "group", "metadata_group")
        if not hasattr(stock, "hpu_tp"):  # A worker may load several models.
            find(_GROUPS, "GroupCoordinator").broadcast_tensor_dict = _packed(stock)

    def describe(self) -> str:
        return "Where vLLM calls broadcast_tensor_dict, the tensors of one dtype share a broadcast."


def _packed(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def broadcast_tensor_dict(
        self: Any, tensor_dict: Any = None, src: int = 0, group: Any = None, metadata_group: Any = None
    ) -> Any:
        communicator = getattr(self, "device_communicator", None)
        if not isinstance(communicator, HpuTpCommunicator):  # The world group, and groups of one rank.
            return stock(self, tensor_dict, src, group, metadata_group)
        route = None if communicator.settings.broadcast else _OwnChannel(self)
        return communicator.hpu_tp.broadcast_dict(tensor_dict, src, objects=_PICKLE, route=route)

    vars(broadcast_tensor_dict)["hpu_tp"] = True
    return broadcast_tensor_dict
