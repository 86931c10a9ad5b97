"""The bridge's handling of each collective call: its casts, its padding and the steps inside it."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from hpu_tp.emulator import copies
from hpu_tp.emulator.device import DEVICE
from hpu_tp.emulator.exchanges import REDUCTIONS, Exchange, Finish
from hpu_tp.emulator.launch import start_collective
from hpu_tp.emulator.memory import Geometry, on_host
from hpu_tp.emulator.nodes import CollectiveNode
from hpu_tp.emulator.tensors import LazyTensor, allocate, lazy_of, repoint
from hpu_tp.emulator.transport import BARRIERS, GlooWire
from hpu_tp.emulator.unsupported import NotEmulatedError

_REDUCIBLE = (torch.float32, torch.bfloat16)
_UNKNOWN_TO_HCCL = (torch.int16, torch.uint16, torch.uint32, torch.uint64, torch.complex64, torch.complex128)
_EXCHANGEABLE = (*_REDUCIBLE, torch.int32, torch.int64, torch.float8_e4m3fn, torch.float8_e5m2)


class HcclCalls:
    """`unfinished` collects what the Work of the current call must wait for."""

    def __init__(self, transport: GlooWire) -> None:
        self.transport = transport
        self.is_lazy = DEVICE.flags.lazy_collectives
        self.unfinished: list[Finish] = []

    def all_reduce(self, tensor: torch.Tensor, op: Any, kind: str = "all_reduce", root: int = 0) -> None:
        lazy, reduction = lazy_of(tensor), _reduction(op)
        self._store_sync()
        wide = lazy if lazy.dtype in _REDUCIBLE else _cast(lazy, torch.float32)
        self._issue(kind, wide, wide, reduction=reduction, peer=root)
        _cast_back(lazy, wide)

    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        lazy = lazy_of(tensor)
        _pad(lazy)
        self._store_sync()
        self._issue("broadcast", lazy, lazy, peer=root)
        if self.is_lazy:
            DEVICE.step()

    def all_gather(self, output: torch.Tensor, tensor: torch.Tensor) -> None:
        source, target = lazy_of(tensor), lazy_of(output)
        self._check_sizes("all_gather", whole=target, part=source)
        padded = _pad(source)
        if padded:
            copies.step_for_resize(target)
        self._store_sync()
        self._issue("all_gather", source, target)
        if padded:
            DEVICE.step()
            if self.transport.size > 1:  # The bridge copies the rows over their padding, in a launch of its own.
                copies.copy(target, target)
                DEVICE.step()

    def all_gather_list(self, outputs: Sequence[torch.Tensor], tensor: torch.Tensor) -> None:
        source, targets = lazy_of(tensor), [lazy_of(output) for output in outputs]
        self._check_list("all_gather", targets, source)
        for target in targets:
            _pad(target)
        padded = _pad(source)
        flat = allocate((len(targets), source.numel), source.dtype)
        self._store_sync()
        self._issue("all_gather", source, flat)
        DEVICE.guard(flat)
        for index, target in enumerate(targets):
            copies.copy(target, _row(flat, index, target))
        if padded:
            if self.is_lazy:  # The bridge never gives this input its size back.
                with on_host():
                    repoint(tensor, copies.resized(source, (source.numel + 1,)))
            DEVICE.step()

    def reduce_scatter(self, output: torch.Tensor, tensor: torch.Tensor, op: Any) -> None:
        source, target = lazy_of(tensor), lazy_of(output)
        self._check_sizes("reduce_scatter", whole=source, part=target)
        if not self.is_lazy:
            self._reduce_scatter_with_cast(target, source, op)
            return
        undefined = source.dtype not in (*_REDUCIBLE, torch.float64)
        if undefined:
            _warn_undefined(f"reduce_scatter_tensor adds the bits of {source.dtype} as if they were fp32 or bf16")
        self._issue("reduce_scatter", source, target, reduction=_reduction(op), undefined=undefined)

    def reduce_scatter_list(self, output: torch.Tensor, tensors: Sequence[torch.Tensor], op: Any) -> None:
        target, sources = lazy_of(output), [lazy_of(tensor) for tensor in tensors]
        self._check_list("reduce_scatter", sources, target)
        flat = allocate((len(sources), target.numel), target.dtype)
        for index, source in enumerate(sources):
            DEVICE.guard_without_parents(source)
            copies.copy(_row(flat, index, source), source)
        self._reduce_scatter_with_cast(target, flat, op)

    def _reduce_scatter_with_cast(self, target: LazyTensor, source: LazyTensor, op: Any) -> None:
        wide = target
        if source.dtype not in _REDUCIBLE:
            source, wide = _cast(source, torch.float32), allocate(target.shape, torch.float32)
        self._issue("reduce_scatter", source, wide, reduction=_reduction(op))
        _cast_back(target, wide)

    def all_to_all(
        self, output: torch.Tensor, tensor: torch.Tensor, output_splits: Sequence[int], splits: Sequence[int]
    ) -> None:
        source, target = lazy_of(tensor), lazy_of(output)
        counts = self._split(source, splits)
        expected = self._split(target, output_splits) if splits or output_splits else ()
        wide = target
        if target.dtype not in _EXCHANGEABLE:
            wide, source = _cast(target, torch.float32), _cast(source, torch.float32)
        undefined = source.dtype.itemsize == 1 and any(count % 2 for count in counts)
        if undefined:
            _warn_undefined("all_to_all_single sends fp8 in pairs, and does not pad an odd count")
        self._issue("all_to_all", source, wide, source_splits=tuple(splits), expected=expected, undefined=undefined)
        _cast_back(target, wide)

    def transfer(self, kind: str, tensor: torch.Tensor, peer: int, tag: int) -> None:
        if peer == self.transport.rank:
            raise NotEmulatedError("a transfer from a rank to itself")
        lazy = lazy_of(tensor)
        padded = _pad(lazy)
        if kind == "send" and lazy.root.node is not None:
            DEVICE.step()
        self._issue(kind, lazy, lazy, peer=peer, tag=tag)
        if padded:
            copies.step_for_resize(lazy)

    def gather(self, outputs: Sequence[torch.Tensor], tensor: torch.Tensor, root: int) -> None:
        if self.transport.rank != root:
            self.transfer("send", tensor, root, tag=0)
            return
        self._check_list("gather", [lazy_of(output) for output in outputs], source := lazy_of(tensor))
        for peer, output in enumerate(outputs):
            if peer == root:
                DEVICE.guard_without_parents(source)
                copies.copy(lazy_of(output), source)
            else:
                self.transfer("recv", output, peer, tag=0)

    def barrier(self) -> None:
        self._meet_on_host()
        if self.is_lazy:
            DEVICE.step()

    def _issue(self, kind: str, source: LazyTensor, target: LazyTensor, **options: Any) -> None:
        if source.dtype in _UNKNOWN_TO_HCCL:
            raise RuntimeError(f"{kind} cannot take {source.dtype}, which HCCL has no type for")
        exchange = Exchange(self.transport, kind, **options)
        if not 0 <= exchange.peer < self.transport.size:
            raise RuntimeError(f"{kind} names rank {exchange.peer}, but its group has {self.transport.size} ranks")
        if self.is_lazy:
            _issue_lazily(exchange, source, target)
        elif finish := _issue_directly(exchange, source, target):
            self.unfinished.append(finish)

    def _store_sync(self) -> None:
        if DEVICE.flags.store_sync:
            self._meet_on_host()

    def _meet_on_host(self) -> None:
        with on_host():
            self.transport.swap("barrier", [b""] * self.transport.size, BARRIERS)

    def _split(self, lazy: LazyTensor, splits: Sequence[int]) -> tuple[int, ...]:
        """The elements of each rank's part in an all_to_all."""
        rows, size = lazy.shape[0] if lazy.shape else 1, self.transport.size
        if (len(splits), sum(splits)) != (size, rows) if splits else rows % size:
            raise RuntimeError(f"all_to_all cannot split {rows} rows among {size} ranks as {list(splits) or 'equals'}")
        return tuple(count * math.prod(lazy.shape[1:]) for count in splits or [rows // size] * size)

    def _check_sizes(self, kind: str, whole: LazyTensor, part: LazyTensor) -> None:
        if whole.dtype != part.dtype or whole.numel != part.numel * self.transport.size:
            raise RuntimeError(
                f"{kind} on {self.transport.size} ranks cannot pair {part.numel} x {part.dtype} "
                f"with {whole.numel} x {whole.dtype}"
            )

    def _check_list(self, kind: str, parts: Sequence[LazyTensor], model: LazyTensor) -> None:
        if [(part.numel, part.dtype) for part in parts] != [(model.numel, model.dtype)] * self.transport.size:
            raise RuntimeError(f"{kind} needs a list of {self.transport.size} tensors of {model.numel} x {model.dtype}")


def _reduction(op: Any) -> str:
    for name in REDUCTIONS:
        if op == getattr(dist.ReduceOp, name):
            return name
    raise RuntimeError(f"HCCL has no reduction {getattr(op, 'op', op)}: use one of {', '.join(REDUCTIONS)}")


def _cast(lazy: LazyTensor, dtype: torch.dtype) -> LazyTensor:
    DEVICE.guard(lazy)
    result = copies.converted(lazy, dtype)
    result.buffer.permuted = lazy.root.buffer.permuted and len(lazy.shape) >= 3
    return result


def _cast_back(target: LazyTensor, wide: LazyTensor) -> None:
    if wide is not target:
        DEVICE.guard(wide)
        copies.copy(target, wide)


def _pad(lazy: LazyTensor) -> bool:
    """One-byte types travel in pairs, so the bridge resizes an odd tensor. Only the step that causes shows here."""
    is_odd = lazy.dtype.itemsize == 1 and lazy.numel % 2 == 1
    if is_odd:
        copies.step_for_resize(lazy)
    return is_odd


def _row(flat: LazyTensor, index: int, like: LazyTensor) -> LazyTensor:
    strides = tuple(math.prod(like.shape[axis + 1 :]) for axis in range(len(like.shape)))
    return flat.view(Geometry(like.shape, strides, index * like.numel, flat.dtype))


def _warn_undefined(reason: str) -> None:
    warnings.warn(f"on a Gaudi, {reason}: the emulator poisons the result", RuntimeWarning, stacklevel=2)


def _issue_lazily(exchange: Exchange, source: LazyTensor, target: LazyTensor) -> None:
    if exchange.kind != "reduce_scatter" and (source.flagged or source.base is not None):
        DEVICE.step()
    DEVICE.guard_without_parents(target)
    is_fused = _is_fused_view(exchange, source)
    read = source if source.base is None or is_fused else copies.converted(source, source.dtype)
    written = read if target is source else target if target.base is None else allocate(target.shape, target.dtype)
    node = CollectiveNode(exchange)
    node.key = hash((node.key, read.shape, read.dtype))
    memory = read.root.buffer
    node.scrambled = memory.permuted and (is_fused or memory.born == DEVICE.step_number) and exchange.kind != "send"
    memory.sent = DEVICE.step_number
    DEVICE.add(node, [read, written], overwritten=[written])
    target.flagged = True
    if target.base is not None:
        DEVICE.step()
        copies.copy(target, written)
    if DEVICE.flags.lazy_mode == 2:
        DEVICE.step()


def _is_fused_view(exchange: Exchange, source: LazyTensor) -> bool:
    """Releases after 1.19 delete a reshaping or slicing view here, so the collective reads the base's own memory."""
    return (
        DEVICE.flags.view_fusion
        and exchange.kind in ("all_gather", "all_to_all")
        and source.geometry is not None
        and source.geometry.is_contiguous()
        and source.dtype is source.root.dtype
    )


def _issue_directly(exchange: Exchange, source: LazyTensor, target: LazyTensor) -> Finish | None:
    """Gives what remains to be done when the Work is waited for."""
    if DEVICE.capture is not None:
        raise RuntimeError("HPU graphs can capture collectives only with PT_HPU_ENABLE_LAZY_COLLECTIVES=true")
    DEVICE.step()
    with on_host():
        read = _contiguous(source)
        written = read if target is source else _contiguous(target)
        DEVICE.step()
        node = CollectiveNode(exchange)
        node.operands = [read.operand, written.operand]
        finish = start_collective(node)
        if written is target:
            return finish
        finish()
    copies.copy(target, written)
    return None


def _contiguous(lazy: LazyTensor) -> LazyTensor:
    return lazy if lazy.geometry is None or lazy.geometry.is_contiguous() else copies.converted(lazy, lazy.dtype)
