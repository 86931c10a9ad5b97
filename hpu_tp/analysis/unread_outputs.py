"""Which collectives' outputs the device has not read yet. An op whose result nothing keeps is never run."""

from collections.abc import Iterable

from hpu_tp.analysis.events import TensorId
from hpu_tp.analysis.lazy_graph import LazyGraph
from hpu_tp.analysis.memory import Buffer


class UnreadOutputs:
    def __init__(self, graph: LazyGraph) -> None:
        self.buffers: set[Buffer] = set()
        self._tensors = graph.tensors
        self._needed_by: dict[Buffer, frozenset[Buffer]] = {}  # For each pending value, the outputs that it reads.

    def follow(self, operands: Iterable[TensorId], results: Iterable[TensorId]) -> None:
        needed: frozenset[Buffer] = frozenset()
        for tensor in operands:
            buffer = self._tensors[tensor].buffer
            if buffer in self.buffers:
                needed |= {buffer}
            if (inherited := self._needed_by.get(buffer)) and inherited is not needed:
                needed = needed | inherited if needed else inherited
        for tensor in results if needed else ():
            self._needed_by[self._tensors[tensor].buffer] = needed

    def read_by_launch(self) -> set[Buffer]:
        """Call it at each break."""
        read = set[Buffer]().union(*{needed for value, needed in self._needed_by.items() if value.holders})
        self._needed_by.clear()
        return read
