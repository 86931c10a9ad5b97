"""The torch tensors that programs hold.

Each is a plain `torch.Tensor` whose empty storage carries a lazy tensor. Whatever torch does to keep a tensor alive
or to share it (`detach`, `.data`, Parameter subclasses, autograd) therefore does the same to the lazy tensor.
"""

import torch

from hpu_tp.emulator.memory import Geometry, LazyTensor
from hpu_tp.emulator.unsupported import NotEmulatedError

_METADATA_ONLY = torch._C.DispatchKeySet(torch._C.DispatchKey.Meta)


def lazy_of(tensor: torch.Tensor) -> LazyTensor:
    try:
        return torch._C.TensorBase.untyped_storage(tensor).lazy  # type: ignore[attr-defined]
    except AttributeError:
        raise NotEmulatedError(f"a {tensor.device.type} tensor in place of an hpu tensor") from None


def handle_for(lazy: LazyTensor) -> torch.Tensor:
    tensor = torch._C._acc.create_empty_tensor(lazy.shape, lazy.dtype)
    storage = tensor.untyped_storage()
    storage.lazy = lazy  # type: ignore[attr-defined]
    geometry = lazy.geometry
    if geometry is not None and (geometry.offset or geometry.strides != tensor.stride()):
        _set(tensor, storage, geometry)
    return tensor


def repoint(tensor: torch.Tensor, lazy: LazyTensor) -> None:
    """Makes `tensor`, but not its shallow copies, stand for `lazy`."""
    model = handle_for(lazy)
    _set(tensor, model.untyped_storage(), Geometry.of(model))


def _set(tensor: torch.Tensor, storage: torch.UntypedStorage, geometry: Geometry) -> None:
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(
        _METADATA_ONLY, tensor, storage, geometry.offset, geometry.shape, geometry.strides
    )
