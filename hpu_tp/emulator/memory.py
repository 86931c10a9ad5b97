"""Device memory, and the bridge's own record of each tensor."""

import math
import weakref
from typing import TYPE_CHECKING, NamedTuple

import torch

if TYPE_CHECKING:
    from hpu_tp.emulator.nodes import Node

Shape = tuple[int, ...]


class Geometry(NamedTuple):
    """Where a view lies in its base."""

    shape: Shape
    strides: Shape
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Geometry":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    def within(self, data: torch.Tensor) -> torch.Tensor:
        if self.dtype is data.dtype:
            return data.as_strided(self.shape, self.strides, self.offset)
        return torch.empty(0, dtype=self.dtype).set_(data.untyped_storage(), self.offset, self.shape, self.strides)

    def is_contiguous(self) -> bool:
        return torch.empty_strided(self.shape, self.strides, device="meta").is_contiguous()


class Buffer:
    """One device address. Nodes and captured graphs hold the buffer, so they always see its latest contents.

    `born`, `read` and `sent` are the number of the last step in which it was computed, was an operand, or was the
    input of a collective.
    """

    __slots__ = ("__weakref__", "born", "data", "dtype", "permuted", "read", "sent", "shape")

    def __init__(self, shape: Shape, dtype: torch.dtype, data: torch.Tensor | None = None) -> None:
        self.shape = shape
        self.dtype = dtype
        self.data = data
        self.permuted = False
        self.born = self.read = self.sent = -1
        BUFFERS.add(self)

    def contents(self) -> torch.Tensor:
        """A contiguous CPU tensor that starts its storage. Memory that nothing wrote is poison."""
        if self.data is None:
            self.data = poison(torch.empty(self.shape, dtype=self.dtype))
        return self.data


BUFFERS: weakref.WeakSet[Buffer] = weakref.WeakSet()
Operand = tuple[Buffer, Geometry | None]


def resolve(operand: Operand) -> torch.Tensor:
    buffer, geometry = operand
    return buffer.contents() if geometry is None else geometry.within(buffer.contents())


def poison(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype.is_floating_point or tensor.dtype.is_complex:
        return tensor.fill_(math.nan)
    return tensor.fill_(True if tensor.dtype is torch.bool else min(torch.iinfo(tensor.dtype).max, 2**31 - 1) - 2)


class LazyTensor:
    """A base, which owns a buffer, or a view of one. `detach()` and `.data` share the lazy tensor of their source.

    `node` is the pending writer of a base. `flagged` says that a pending collective writes this tensor.
    """

    __slots__ = (
        "__weakref__",
        "base",
        "buffer",
        "dtype",
        "flagged",
        "geometry",
        "node",
        "parent",
        "shape",
        "view_writes",
    )

    def __init__(self, buffer: Buffer, parent: "LazyTensor | None" = None, geometry: Geometry | None = None) -> None:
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
    return LazyTensor(Buffer(shape, dtype))


class OnHost:
    """Hides the emulator's own CPU work from autograd, autocast and the program's dispatch and function modes."""

    __slots__ = ("_guards",)
    _AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)

    def __enter__(self) -> None:
        self._guards = (
            torch._C._InferenceMode(True),
            torch._C._DisableTorchDispatch(),
            torch._C.DisableTorchFunction(),
            torch._C._ExcludeDispatchKeyGuard(self._AUTOCAST),
        )
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)
