"""Device memory, and the emulator's own work on it."""

import contextlib
import math
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch

Shape = tuple[int, ...]
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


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


class DeviceBuffer:
    """One device address. Nodes and captured graphs hold the buffer, so they always see its latest contents.

    `born`, `read` and `sent` are the number of the last step in which it was computed, was an operand, or was the
    input of a collective.
    """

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


BUFFERS: weakref.WeakSet[DeviceBuffer] = weakref.WeakSet()
Operand = tuple[DeviceBuffer, Geometry | None]


def resolve(operand: Operand) -> torch.Tensor:
    buffer, geometry = operand
    return buffer.contents() if geometry is None else geometry.within(buffer.contents())


def poison(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype.is_floating_point or tensor.dtype.is_complex:
        return tensor.fill_(math.nan)
    return tensor.fill_(True if tensor.dtype is torch.bool else min(torch.iinfo(tensor.dtype).max, 2**31 - 1) - 2)


@contextlib.contextmanager
def on_host(inference: bool = True) -> Iterator[None]:
    """Hides the emulator's own CPU work from autograd, autocast and the program's dispatch and function modes."""
    with (
        torch._C._InferenceMode(inference),
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._ExcludeDispatchKeyGuard(_AUTOCAST),
    ):
        yield
