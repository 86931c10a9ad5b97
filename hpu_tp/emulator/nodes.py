"""The pending graph: compute and collectives that wait for the next step."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import torch

from hpu_tp.emulator.memory import Buffer, Operand, resolve

if TYPE_CHECKING:
    from hpu_tp.emulator.exchanges import Exchange

Kernel = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]


class Node:
    """`key` identifies the operation for the recipe cache. `after` holds the pending writers of the operands."""

    __slots__ = ("after", "key", "number", "operands", "overwrites", "results")

    def __init__(self, key: int) -> None:
        self.key = key
        self.number = 0
        self.after: list[Node] = []
        self.operands: list[Operand] = []
        self.overwrites: Sequence[Buffer] = ()
        self.results: Sequence[Buffer] = ()

    def touches(self, buffer: Buffer) -> bool:
        return any(operand is buffer for operand, _ in self.operands) or self.writes(buffer)

    def writes(self, buffer: Buffer) -> bool:
        return buffer in self.overwrites or buffer in self.results


class Compute(Node):
    __slots__ = ("kernel",)

    def __init__(self, key: int, kernel: Kernel) -> None:
        super().__init__(key)
        self.kernel = kernel

    def run(self) -> None:
        tensors = [resolve(operand) for operand in self.operands]
        for buffer, result in zip(self.results, self.kernel(tensors), strict=False):
            if not result.is_contiguous() or result.storage_offset():
                result = result.clone(memory_format=torch.contiguous_format)
            buffer.data = result


class Collective(Node):
    """Its operands are the source, then the target. `scrambled`: the source's permutation was lost (H6)."""

    __slots__ = ("exchange", "scrambled")

    def __init__(self, exchange: "Exchange") -> None:
        super().__init__(exchange.key)
        self.exchange = exchange
        self.scrambled = False

    @property
    def source(self) -> Buffer:
        return self.operands[0][0]

    @property
    def target(self) -> Buffer:
        return self.operands[1][0]


def post_order(roots: Iterable[Node]) -> list[Node]:
    """What `roots` need, depth first, with each node's operands taken last to first as in the bridge."""
    order: list[Node] = []
    seen: set[Node] = set()
    for root in roots:
        stack = [(root, False)]
        while stack:
            node, expanded = stack.pop()
            if expanded:
                order.append(node)
            elif node not in seen:
                seen.add(node)
                stack.append((node, True))
                stack.extend([(earlier, False) for earlier in node.after if earlier not in seen])
    return order
