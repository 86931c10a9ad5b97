"""One launch: a recipe of compute, then the graph's collectives."""

import functools
import operator
import time
from collections.abc import Iterable, Sequence

from hpu_tp.emulator import COUNTS
from hpu_tp.emulator.exchanges import Finish
from hpu_tp.emulator.faults import inject_faults
from hpu_tp.emulator.memory import Buffer, resolve
from hpu_tp.emulator.nodes import Collective, Compute, Node


class Launch:
    def __init__(self, nodes: Sequence[Node], signal_from_graph: bool = False) -> None:
        """`nodes` are in post-order, which the collectives keep. Compute runs in the order that it was issued."""
        self.recipe = sorted((node for node in nodes if isinstance(node, Compute)), key=operator.attrgetter("number"))
        self.collectives = [node for node in nodes if isinstance(node, Collective)]
        self.key = _structure([*self.recipe, *self.collectives])
        self.scratch: list[Buffer] = []
        self._early = self._signalled() if signal_from_graph else []
        inject_faults(self.recipe, self.collectives)

    @functools.cached_property
    def operands(self) -> set[Buffer]:
        return {buffer for node in [*self.recipe, *self.collectives] for buffer, _ in node.operands}

    @functools.cached_property
    def overwrites(self) -> set[Buffer]:
        return {buffer for node in [*self.recipe, *self.collectives] for buffer in node.overwrites}

    @functools.cached_property
    def results(self) -> set[Buffer]:
        return {buffer for node in self.recipe for buffer in node.results}

    def run(self, compile_only: bool) -> None:
        """PT_COMPILE_ONLY_MODE skips the recipe, but not the collectives."""
        start = time.thread_time_ns()
        try:
            if compile_only:
                run_collectives(self.collectives)
            else:
                self._run()
        finally:
            COUNTS["launch_cpu_ns"] += time.thread_time_ns() - start

    def _run(self) -> None:
        done = 0
        for position, collective in zip(self._early, self.collectives, strict=False):
            for node in self.recipe[done:position]:
                node.run()
            run_collectives([collective])
            done = position
        for node in self.recipe[done:]:
            node.run()
        run_collectives(self.collectives[len(self._early) :])
        for buffer in self.scratch:
            buffer.data = None

    def _signalled(self) -> list[int]:
        """How much of the recipe precedes each leading collective that starts as soon as its input exists (H2)."""
        positions = [0]
        for collective in self.collectives:
            source, target = collective.source, collective.target
            writers = [index for index, node in enumerate(self.recipe) if node.writes(source)]
            # Waiting for the whole recipe is the harmful outcome when later compute reaches an operand (H11, H12).
            must_wait = any(
                (node.number > collective.number and node.touches(source))
                or (target is not source and node.touches(target))
                for node in self.recipe
            )
            if not writers or must_wait or collective.exchange.is_point_to_point:
                break
            positions.append(max(positions[-1], writers[-1] + 1))
        return positions[1:]


def run_collectives(collectives: Iterable[Collective]) -> None:
    """Runs them in order. Adjacent sends and receives proceed together, so that a batch of them cannot deadlock."""
    unfinished: list[Finish] = []
    for collective in collectives:
        if not collective.exchange.is_point_to_point:
            _finish(unfinished)
        unfinished.append(start_collective(collective))
    _finish(unfinished)


def start_collective(collective: Collective) -> Finish:
    """Every collective of every process group reaches the wire through here, replays included."""
    COUNTS["collectives"] += 1
    source, target = map(resolve, collective.operands)
    if collective.scrambled:
        buffer, geometry = collective.operands[0]
        source = buffer.contents().movedim(1, -1).contiguous().view(buffer.shape)
        source = source if geometry is None else geometry.within(source)
    return collective.exchange.start(source, target)


def _finish(unfinished: list[Finish]) -> None:
    while unfinished:
        unfinished.pop(0)()


def _structure(nodes: Iterable[Node]) -> int:
    """Equal for graphs that differ only in their addresses."""
    numbers: dict[Buffer, int] = {}
    parts: list[int] = []
    for node in nodes:
        parts.append(node.key)
        for buffer, _ in node.operands:
            parts.append(numbers.setdefault(buffer, len(numbers)))
        for buffer in node.results:
            numbers[buffer] = len(numbers)
    return hash(tuple(parts))
