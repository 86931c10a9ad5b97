"""How a collective enters the device: as a node of the lazy graph, or straight away."""

from hpu_tp.emulator import copies
from hpu_tp.emulator.device import DEVICE
from hpu_tp.emulator.exchanges import Exchange, Finish
from hpu_tp.emulator.launch import start_collective
from hpu_tp.emulator.memory import LazyTensor, OnHost, allocate
from hpu_tp.emulator.nodes import Collective


def issue_lazily(exchange: Exchange, source: LazyTensor, target: LazyTensor) -> None:
    if exchange.kind != "reduce_scatter" and (source.flagged or source.base is not None):
        DEVICE.step()
    DEVICE.guard_without_parents(target)
    is_fused = _is_fused_view(exchange, source)
    read = source if source.base is None or is_fused else copies.converted(source, source.dtype)
    written = read if target is source else target if target.base is None else allocate(target.shape, target.dtype)
    node = Collective(exchange)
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


def issue_directly(exchange: Exchange, source: LazyTensor, target: LazyTensor) -> Finish | None:
    """Gives what remains to be done when the Work is waited for."""
    if DEVICE.capture is not None:
        raise RuntimeError("HPU graphs can capture collectives only with PT_HPU_ENABLE_LAZY_COLLECTIVES=true")
    DEVICE.step()
    with OnHost():
        read = _contiguous(source)
        written = read if target is source else _contiguous(target)
        DEVICE.step()
        node = Collective(exchange)
        node.operands = [read.operand, written.operand]
        finish = start_collective(node)
        if written is target:
            return finish
        finish()
    copies.copy(target, written)
    return None


def _contiguous(lazy: LazyTensor) -> LazyTensor:
    return lazy if lazy.geometry is None or lazy.geometry.is_contiguous() else copies.converted(lazy, lazy.dtype)
