"""The pending graph: compute and collectives that wait for the next step."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from hpu_tp.emulator.memory import Buffer, Operand, resolve

if TYPE_CHECKING:
    from hpu_tp.emulator.exchanges import Exchange

Kernel = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]
_PACKAGE = Path(__file__).parent.parent
_NOT_THE_PROGRAM = tuple(
    f"{folder}{os.sep}" for folder in (_PACKAGE / "emulator", _PACKAGE / "tracing", Path(torch.__file__).parent)
)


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
    """`name` and `line` say what was issued and where, for when the kernel fails in a later launch."""

    __slots__ = ("kernel", "line", "name")

    def __init__(self, key: int, kernel: Kernel, name: str = "a copy") -> None:
        super().__init__(key)
        self.kernel = kernel
        self.name = name
        self.line = _issuing_line()

    def run(self) -> None:
        try:
            results = self.kernel([resolve(operand) for operand in self.operands])
        except Exception as error:
            error.args = (f"{self.name}, issued at {self.line[0]}:{self.line[1]}, failed at its launch: {error}",)
            raise
        for buffer, result in zip(self.results, results, strict=False):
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


def _issuing_line() -> tuple[str, int]:
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_NOT_THE_PROGRAM):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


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
