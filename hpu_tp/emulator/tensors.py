"""The bridge's record of each tensor, and the handles through which programs hold it.

A handle is a plain `torch.Tensor` whose empty storage carries a lazy tensor. Whatever torch does to keep a tensor alive
or to share it (`detach`, `.data`, Parameter subclasses, autograd) therefore does the same to the lazy tensor.
"""

import math

import torch

from hpu_tp.emulator.memory import DeviceBuffer, Geometry, Operand, Shape
from hpu_tp.emulator.nodes import Node
from hpu_tp.emulator.unsupported import NotEmulatedError

_METADATA_ONLY = torch._C.DispatchKeySet(torch._C.DispatchKey.Meta)


class LazyTensor:
    """A base, which owns a buffer, or a view of one. `detach()` and `.data` share the lazy tensor of their source.

    `node` is the pending writer of a base. `flagged` says that a pending collective writes this tensor.
    """

    def __init__(
        self, buffer: DeviceBuffer, parent: "LazyTensor | None" = None, geometry: Geometry | None = None
    ) -> None:
        self.buffer = buffer  # A view's copy of this may be stale: go through `root`.
        self.parent = parent
        self.base: LazyTensor | None = parent and parent.root
        self.geometry = geometry
        self.shape: Shape = (geometry or buffer).shape
        self.dtype: torch.dtype = (geometry or buffer).dtype
        self.node: Node | None = None
        self.flagged = False
        self.view_writes = 0

    @property
    def root(self) -> "LazyTensor":
        return self.base or self

    @property
    def operand(self) -> Operand:
        return (self.base or self).buffer, self.geometry

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def superseded(self) -> bool:
        """After two writes through views, the bridge keeps the flag on a version that no step flushes."""
        return self.view_writes >= 2

    def has_flagged_ancestor(self) -> bool:
        ancestor = self.parent
        while ancestor is not None:
            if ancestor.flagged and not ancestor.superseded:
                return True
            ancestor = ancestor.parent
        return False

    def view(self, geometry: Geometry) -> "LazyTensor":
        return LazyTensor(self.root.buffer, self, geometry)


def allocate(shape: Shape, dtype: torch.dtype) -> LazyTensor:
    return LazyTensor(DeviceBuffer(shape, dtype))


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
