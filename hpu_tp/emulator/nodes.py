"""The pending graph: compute and collectives that wait for the next step."""

from collections.abc import Callable, Iterable, Sequence

import torch

from hpu_tp.emulator.exchanges import Exchange
from hpu_tp.emulator.memory import DeviceBuffer, Operand, resolve
from hpu_tp.hooks import stack_walker

Kernel = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]
_issuing_frame = stack_walker(("hpu_tp.emulator.", "hpu_tp.tracing.", "hpu_tp.hooks.", "torch."))


class Node:
    """`key` identifies the operation for the recipe cache. `after` holds the pending writers of the operands."""

    def __init__(self, key: int) -> None:
        self.key = key
        self.number = 0
        self.after: list[Node] = []
        self.operands: list[Operand] = []
        self.overwrites: Sequence[DeviceBuffer] = ()
        self.results: Sequence[DeviceBuffer] = ()

    def touches(self, buffer: DeviceBuffer) -> bool:
        return any(operand is buffer for operand, _ in self.operands) or self.writes(buffer)

    def writes(self, buffer: DeviceBuffer) -> bool:
        return buffer in self.overwrites or buffer in self.results


class ComputeNode(Node):
    """`name` and `line` say what was issued and where, for when the kernel fails in a later launch."""

    def __init__(self, key: int, kernel: Kernel, name: str = "a copy") -> None:
        super().__init__(key)
        self.kernel = kernel
        self.name = name
        frame, _ = _issuing_frame()
        self.line = frame.f_code.co_filename, frame.f_lineno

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


class CollectiveNode(Node):
    """Its operands are the source, then the target. `scrambled`: the source's permutation was lost."""

    def __init__(self, exchange: Exchange) -> None:
        super().__init__(hash(exchange))
        self.exchange = exchange
        self.scrambled = False

    @property
    def source(self) -> DeviceBuffer:
        return self.operands[0][0]

    @property
    def target(self) -> DeviceBuffer:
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
