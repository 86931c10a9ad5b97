"""Moving values: between host and device, and within the device."""

import math
import warnings

import torch

from hpu_tp.emulator import COUNTS
from hpu_tp.emulator.device import DEVICE
from hpu_tp.emulator.memory import Shape, on_host, poison, resolve
from hpu_tp.emulator.nodes import ComputeNode
from hpu_tp.emulator.tensors import LazyTensor, allocate

_INT32 = torch.iinfo(torch.int32)


def count_upload(non_blocking: bool) -> None:
    COUNTS["uploads"] += 1
    COUNTS["blocking_uploads"] += not non_blocking


def from_host(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> LazyTensor:
    lazy = allocate(tuple(tensor.shape), dtype or tensor.dtype)
    with on_host():
        lazy.buffer.data = torch.empty(lazy.shape, dtype=lazy.dtype)
        _store(lazy.buffer.data, tensor)
    return lazy


def upload(target: LazyTensor, tensor: torch.Tensor) -> None:
    if target.base is not None:
        DEVICE.guard_without_parents(target)
        copy(target, from_host(tensor, target.dtype))
        DEVICE.finish_op()
        return
    if target.flagged or target.node is not None:
        DEVICE.step()
    with on_host():
        DEVICE.in_flight.wait_for([target.buffer])
        DEVICE.spare_pending_readers(target.buffer)
        _store(target.buffer.contents(), tensor)
    target.buffer.permuted = False


def download(source: LazyTensor) -> torch.Tensor:
    """The device's own memory: copy it before handing it to the program."""
    if source.flagged or source.root.node is not None:
        DEVICE.step()
    with on_host():
        if source.geometry is not None and source.numel and not source.geometry.is_contiguous():
            DEVICE.count_launch(hash(("strided read", source.geometry)), has_recipe=True)
        return peek(source)


def peek(source: LazyTensor) -> torch.Tensor:
    DEVICE.in_flight.wait_for([source.root.buffer])
    return resolve(source.operand)


def copy(target: LazyTensor, source: LazyTensor) -> None:
    """A pending, unguarded `target.copy_(source)`."""
    key = hash(("copy", _description(target), _description(source)))
    DEVICE.add(ComputeNode(key, _copy_kernel), [target, source], overwritten=[target])


def converted(source: LazyTensor, dtype: torch.dtype) -> LazyTensor:
    """A pending, unguarded, contiguous copy."""
    result = allocate(source.shape, dtype)
    key = hash(("convert", _description(source), dtype))
    DEVICE.add(ComputeNode(key, lambda tensors: [tensors[0].to(dtype, copy=True)]), [source], results=[result])
    return result


def rewrite_out_of_place(lazy: LazyTensor) -> None:
    """Moves a base to a new address, leaving the old one to the nodes that already read it."""
    moved = converted(lazy, lazy.dtype)
    moved.buffer.permuted = lazy.buffer.permuted
    lazy.buffer, lazy.node = moved.buffer, moved.node


def step_for_resize(lazy: LazyTensor) -> None:
    """The bridge can resize only a tensor that already has memory of its own."""
    if lazy.flagged or lazy.base is not None or lazy.node is not None:
        DEVICE.step()


def resized(source: LazyTensor, shape: Shape) -> LazyTensor:
    result = allocate(shape, source.dtype)
    kept = min(source.numel, math.prod(shape))

    def kernel(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        data = poison(torch.empty(shape, dtype=tensors[0].dtype))
        data.view(-1)[:kept] = tensors[0].reshape(-1)[:kept]
        return [data]

    if kept:
        DEVICE.add(ComputeNode(hash(("resize", _description(source), shape)), kernel), [source], results=[result])
    return result


def _description(lazy: LazyTensor) -> object:
    return lazy.geometry or (lazy.shape, lazy.dtype)


def _copy_kernel(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    target, source = tensors
    overlapping = target.untyped_storage() is source.untyped_storage()
    target.copy_(source.clone() if overlapping else source)
    return []


def _store(data: torch.Tensor, tensor: torch.Tensor) -> None:
    if data.dtype is tensor.dtype is torch.bool:  # An upload keeps the bytes, where `copy_` would make each 0 or 1.
        data, tensor = data.view(torch.uint8), tensor.view(torch.uint8)
    data.copy_(tensor)
    if data.dtype is torch.int64 and data.numel() and not DEVICE.flags.int64 and DEVICE.flags.lazy_mode:
        lowest, highest = map(int, data.aminmax())
        if lowest < _INT32.min or highest > _INT32.max:
            warnings.warn(
                "an int64 value does not fit the 32 bits in which a Gaudi stores it, although the emulator keeps it: "
                "set PT_ENABLE_INT64_SUPPORT=1",
                RuntimeWarning,
                stacklevel=4,
            )
