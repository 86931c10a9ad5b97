"""One launch: a recipe of compute, then the graph's collectives."""

import collections
import functools
import operator
from collections.abc import Collection, Iterable, Sequence

from hpu_tp.emulator import COUNTS
from hpu_tp.emulator.exchanges import Finish
from hpu_tp.emulator.memory import DeviceBuffer, poison, resolve
from hpu_tp.emulator.nodes import CollectiveNode, ComputeNode, Node

_DEPTH = 64  # Older collectives in flight count as finished, which bounds the memory that they hold.


class GraphLaunch:
    def __init__(self, nodes: Sequence[Node], signal_from_graph: bool = False) -> None:
        """`nodes` are in post-order, which the collectives keep. Compute runs in the order that it was issued."""
        self.recipe = sorted(
            (node for node in nodes if isinstance(node, ComputeNode)), key=operator.attrgetter("number")
        )
        self.collectives = [node for node in nodes if isinstance(node, CollectiveNode)]
        self.key = _structure([*self.recipe, *self.collectives])
        self.inputs = 0
        self.scratch: list[DeviceBuffer] = []
        self._early = self._signalled() if signal_from_graph else []

    @functools.cached_property
    def operands(self) -> set[DeviceBuffer]:
        return {buffer for node in [*self.recipe, *self.collectives] for buffer, _ in node.operands}

    @functools.cached_property
    def overwrites(self) -> set[DeviceBuffer]:
        return {buffer for node in [*self.recipe, *self.collectives] for buffer in node.overwrites}

    @functools.cached_property
    def results(self) -> set[DeviceBuffer]:
        return {buffer for node in self.recipe for buffer in node.results}

    def run(self) -> None:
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
        """How much of the recipe precedes each leading collective that starts as soon as its input exists."""
        positions = [0]
        for collective in self.collectives:
            source, target = collective.source, collective.target
            writers = [index for index, node in enumerate(self.recipe) if node.writes(source)]
            # Waiting for the whole recipe is the harmful outcome when later compute reaches an operand.
            must_wait = any(
                (node.number > collective.number and node.touches(source))
                or (target is not source and node.touches(target))
                for node in self.recipe
            )
            if not writers or must_wait or collective.exchange.is_point_to_point:
                break
            positions.append(max(positions[-1], writers[-1] + 1))
        return positions[1:]


def run_collectives(collectives: Iterable[CollectiveNode]) -> None:
    """Runs them in order. Adjacent sends and receives proceed together, so that a batch of them cannot deadlock."""
    unfinished: list[Finish] = []
    for collective in collectives:
        if not collective.exchange.is_point_to_point:
            _finish(unfinished)
        unfinished.append(start_collective(collective))
    _finish(unfinished)


def start_collective(collective: CollectiveNode) -> Finish:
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
    numbers: dict[DeviceBuffer, int] = {}
    parts: list[int] = []
    for node in nodes:
        parts.append(node.key)
        for buffer, _ in node.operands:
            parts.append(numbers.setdefault(buffer, len(numbers)))
        for buffer in node.results:
            numbers[buffer] = len(numbers)
    return hash(tuple(parts))


class InFlight:
    """Gathers and scatters that the device may still be running.

    The bridge records a collective's completion on its output's address only. A later recipe that overwrites the input
    therefore races with it, unless something has waited for that output, or for a later one on the same communicator.
    """

    def __init__(self) -> None:
        self._collectives: collections.deque[CollectiveNode] = collections.deque(maxlen=_DEPTH)

    def before(self, launch: GraphLaunch) -> None:
        if not self._collectives:
            return
        self.wait_for(launch.operands)
        for collective in self._collectives:
            source = collective.source
            if source is not collective.target and any(source in node.overwrites for node in launch.recipe):
                poison(resolve(collective.operands[1]))

    def after(self, launch: GraphLaunch) -> None:
        for collective in launch.collectives:
            if self._collectives or collective.source is not collective.target:
                self._collectives.append(collective)

    def wait_for(self, buffers: Collection[DeviceBuffer]) -> None:
        drained = set()
        running: list[CollectiveNode] = []
        for collective in reversed(self._collectives):
            if collective.target in buffers:
                drained.add(collective.exchange.transport)
            if collective.exchange.transport not in drained:
                running.append(collective)
        self._collectives = collections.deque(reversed(running), maxlen=_DEPTH)

    def wait_for_all(self) -> None:
        self._collectives.clear()
