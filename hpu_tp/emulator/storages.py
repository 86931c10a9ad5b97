"""Storages. The device's hold no bytes, so copying, pickling and loading go by value. The host's are pinned in name."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hpu_tp.emulator import copies
from hpu_tp.emulator.memory import on_host
from hpu_tp.emulator.tensors import repoint
from hpu_tp.emulator.unsupported import NotEmulatedError

_BEFORE_TORCHS_OWN_LOADERS = 15


def register(aten: torch.library.Library) -> None:
    aten.impl("_pin_memory", _pin_memory, "CPU")
    aten.impl("is_pinned", lambda tensor, device=None: hasattr(tensor.untyped_storage(), "pinned"), "CPU")
    _copy_and_pickle_by_value()
    _refuse_raw_storages()
    torch.serialization.register_package(_BEFORE_TORCHS_OWN_LOADERS, lambda storage: None, _load)


def set_storage(
    tensor: torch.Tensor,
    storage: torch.UntypedStorage,
    offset: int = 0,
    size: Sequence[int] | None = None,
    strides: Sequence[int] = (),
) -> torch.Tensor:
    """`Tensor.set_`, for the storages that `torch.load` maps to the device."""
    loaded = getattr(storage, "loaded", None)
    if loaded is None or size is None:
        raise NotEmulatedError("Tensor.set_ with a storage")
    with on_host():
        lazy = copies.from_host(torch.empty(0, dtype=tensor.dtype).set_(loaded, offset, size, strides))
    repoint(tensor, lazy)
    return tensor


def _pin_memory(tensor: torch.Tensor, device: object = None) -> torch.Tensor:
    pinned = tensor.clone()
    pinned.untyped_storage().pinned = True  # type: ignore[attr-defined]
    return pinned


def _load(storage: Any, location: str) -> torch.UntypedStorage | None:
    if location.partition(":")[0] != "hpu":
        return None
    if getattr(storage, "_torch_load_uninitialized", False):  # Its bytes are read after its tensors are built.
        raise NotEmulatedError("torch.load to the device from the format before zip files")
    on_device = torch.empty(0, device="hpu").untyped_storage()
    on_device.loaded = storage  # type: ignore[attr-defined]
    return on_device


def _refuse_raw_storages() -> None:
    """A device written in Python has no allocator, and torch would crash on the null pointer."""
    new: Callable[..., Any] = torch.UntypedStorage.__new__

    def new_unless_on_device(cls: type, *args: Any, **kwargs: Any) -> Any:
        if (device := kwargs.get("device")) is not None and torch.device(device).type == "hpu":
            raise NotEmulatedError("a raw storage on the device")
        return new(cls, *args, **kwargs)

    torch.UntypedStorage.__new__ = staticmethod(new_unless_on_device)  # type: ignore[method-assign]


def _copy_and_pickle_by_value() -> None:
    deepcopy: Callable[..., Any] = torch.Tensor.__deepcopy__
    reduce: Callable[..., Any] = torch.Tensor._reduce_ex_internal

    def deepcopy_by_value(tensor: torch.Tensor, memo: dict[int, Any]) -> Any:
        if tensor.device.type != "hpu" or not tensor.is_leaf:
            return deepcopy(tensor, memo)
        twin = memo[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        twin.grad, twin.__dict__ = copy.deepcopy(tensor.grad, memo), copy.deepcopy(tensor.__dict__, memo)
        return twin

    def reduce_by_value(tensor: torch.Tensor, protocol: int) -> Any:
        if tensor.device.type != "hpu":
            return reduce(tensor, protocol)
        state = (tensor.detach().cpu(), tensor.dtype, str(tensor.device), tensor.requires_grad)
        return torch._utils._rebuild_device_tensor_from_cpu_tensor, state

    torch.Tensor.__deepcopy__ = deepcopy_by_value  # type: ignore[method-assign]
    torch.Tensor._reduce_ex_internal = reduce_by_value  # type: ignore[method-assign]
