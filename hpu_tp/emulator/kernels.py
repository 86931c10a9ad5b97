"""Operators that the bridge writes by hand: allocation, copies, resizing and reading a scalar."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from hpu_tp.emulator import COUNTS, copies
from hpu_tp.emulator.device import DEVICE
from hpu_tp.emulator.memory import on_host
from hpu_tp.emulator.operators import dispatch
from hpu_tp.emulator.storages import set_storage
from hpu_tp.emulator.tensors import allocate, handle_for, lazy_of, repoint


def _empty(
    size: Sequence[int], strides: object = None, *, dtype: torch.dtype | None = None, **options: Any
) -> torch.Tensor:
    if any(extent < 0 for extent in size):
        raise RuntimeError(f"Trying to create tensor with negative dimension: {list(size)}")
    return handle_for(allocate(tuple(size), dtype or torch.get_default_dtype()))


def _to_copy(
    tensor: torch.Tensor, *, dtype: torch.dtype | None = None, device: torch.device | None = None, **options: Any
) -> torch.Tensor:
    dtype = dtype or tensor.dtype
    if tensor.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    if tensor.is_cpu:
        copies.count_upload(options.get("non_blocking", False))
        return handle_for(copies.from_host(tensor, dtype))
    if device is None or device.type == "hpu":
        return dispatch("aten::_to_copy", tensor, dtype=dtype)
    result = torch.empty(tensor.shape, dtype=dtype, device=device)
    return result if result.is_meta else _copy_(result, tensor, options.get("non_blocking", False))


def _copy_(target: torch.Tensor, source: torch.Tensor | float, non_blocking: bool = False) -> torch.Tensor:
    if not isinstance(source, torch.Tensor):
        source = torch.tensor(source, dtype=target.dtype, device="cpu")
    _check_broadcast(target.shape, source.shape)
    if target.is_cpu:
        COUNTS["blocking_reads"] += not non_blocking
        data = copies.download(lazy_of(source))
        with on_host(), torch._C._AutoDispatchBelowADInplaceOrView():
            target.copy_(data)
    elif source.is_cpu:
        copies.count_upload(non_blocking)
        copies.upload(lazy_of(target), source)
    elif (written := lazy_of(target)) is not (read := lazy_of(source)):
        if DEVICE.flags.accumulation_thread:
            DEVICE.guard_without_parents(read)
        else:
            DEVICE.guard(read)
            DEVICE.guard(written)
        copies.copy(written, read)
        DEVICE.finish_op()
    return target


def _check_broadcast(target: torch.Size, source: torch.Size) -> None:
    trailing = zip(reversed(source), reversed(target), strict=False)
    if len(source) > len(target) or any(extent not in (1, wanted) for extent, wanted in trailing):
        raise RuntimeError(f"copy_ cannot broadcast a source of shape {list(source)} to {list(target)}")


def _local_scalar_dense(tensor: torch.Tensor) -> Any:
    COUNTS["blocking_reads"] += 1
    DEVICE.step()
    with on_host():
        return copies.peek(lazy_of(tensor)).item()


def _resize_(tensor: torch.Tensor, size: Sequence[int], **options: Any) -> torch.Tensor:
    lazy = lazy_of(tensor)
    if lazy.shape != tuple(size):
        copies.step_for_resize(lazy)
        repoint(tensor, copies.resized(lazy, tuple(size)))
        DEVICE.finish_op()
    return tensor


def _set_(tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    repoint(tensor, lazy_of(source))
    return tensor


def _histc(tensor: torch.Tensor, *args: Any) -> torch.Tensor:
    """Expert routers count integers with it on accelerators, which the CPU kernel cannot."""
    counts = dispatch("aten::histc", tensor if tensor.is_floating_point() else tensor.double(), *args)
    return counts.to(tensor.dtype)


def _one_hot(tensor: torch.Tensor, classes: int = -1) -> torch.Tensor:
    """vllm-gaudi counts on a row of zeros for -1."""
    classes = int(tensor.max()) + 1 if classes == -1 else classes
    return (tensor.unsqueeze(-1) == torch.arange(classes, device=tensor.device)).long()


class HiddenMatmul(torch.autograd.Function):
    """The lazy bridge calls its kernel straight from autograd, so only `inference_mode` shows it to a dispatch mode."""

    @staticmethod
    def forward(ctx: Any, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(left, right)
        if any(torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python) for tensor in (left, right)):
            with torch._C._AutoDispatchBelowAutograd():  # A subclass, such as a fake tensor, is not on the device.
                return left @ right
        return dispatch("aten::matmul", left, right)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        left, right = ctx.saved_tensors
        return _matmul_backward(grad, left, right, ctx.needs_input_grad)


def _matmul_backward(
    grad: torch.Tensor, left: torch.Tensor, right: torch.Tensor, wanted: Sequence[bool]
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    rows = left if left.dim() > 1 else left.unsqueeze(0)
    columns = right if right.dim() > 1 else right.unsqueeze(1)
    grad = grad if right.dim() > 1 else grad.unsqueeze(-1)
    grad = grad if left.dim() > 1 else grad.unsqueeze(-2)
    return (
        (grad @ columns.mT).sum_to_size(rows.shape).reshape(left.shape) if wanted[0] else None,
        (rows.mT @ grad).sum_to_size(columns.shape).reshape(right.shape) if wanted[1] else None,
    )


def _linear_backward(
    inputs: torch.Tensor, grad: torch.Tensor, weight: torch.Tensor, wanted: Sequence[bool]
) -> tuple[torch.Tensor | None, ...]:
    rows = grad.reshape(-1, weight.shape[0])
    return (
        grad @ weight if wanted[0] else None,
        rows.t() @ inputs.reshape(-1, weight.shape[1]) if wanted[1] else None,
        rows.sum(0) if wanted[2] else None,
    )


KERNELS: dict[str, Callable[..., Any]] = {
    "empty.memory_format": _empty,
    "empty_strided": _empty,
    "empty_permuted": _empty,
    "_to_copy": _to_copy,
    "copy_": _copy_,
    "_local_scalar_dense": _local_scalar_dense,
    "resize_": _resize_,
    "resize_as_": lambda tensor, other, **options: _resize_(tensor, other.shape),
    "set_": lambda tensor: _resize_(tensor, [0]),
    "set_.source_Tensor": _set_,
    "set_.source_Storage": set_storage,
    "set_.source_Storage_storage_offset": set_storage,
    "histc": _histc,
    "one_hot": _one_hot,
    "matmul_backward": _matmul_backward,
    "linear_backward": _linear_backward,
    # Lets `Module.to` keep its Parameter objects, and with them tied weights, as it does on a Gaudi.
    "_has_compatible_shallow_copy_type": lambda tensor, other: (
        tensor.layout is other.layout and not (tensor.is_meta or other.is_meta)
    ),
}
