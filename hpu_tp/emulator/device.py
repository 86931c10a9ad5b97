"""The lazy device: it collects nodes, and turns them into a launch at each step."""

import contextlib
import itertools
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence

import torch

from hpu_tp.emulator import COUNTS
from hpu_tp.emulator.flags import Flags
from hpu_tp.emulator.launch import GraphLaunch, InFlight
from hpu_tp.emulator.memory import DeviceBuffer, Operand, on_host
from hpu_tp.emulator.nodes import ComputeNode, Node, post_order
from hpu_tp.emulator.tensors import LazyTensor, lazy_of


class Device:
    def __init__(self) -> None:
        self.capture: list[GraphLaunch] | None = None
        self.in_flight = InFlight()
        self.generator = torch.Generator()
        self.step_number = 0
        self.compiled: set[int] = set()
        self.cache_hits = 0
        self.recipe_ids: list[str] = []
        self._pending: dict[int, weakref.ref[LazyTensor]] = {}
        self._node_numbers = itertools.count()
        self._nodes_since_step = self._ops_since_step = 0
        self._staging = False
        self.region_inputs: set[Operand] | None = None
        self.dry_run = False
        self.configure(Flags({}))

    def configure(self, flags: Flags) -> None:
        self.flags = flags
        self._op_limit = flags.max_compound_ops

    def add(
        self,
        node: Node,
        operands: Sequence[LazyTensor],
        overwritten: Sequence[LazyTensor] = (),
        results: Sequence[LazyTensor] = (),
    ) -> None:
        """Makes `node` pending. What it overwrites must be among its operands."""
        node.number = next(self._node_numbers)
        for lazy in operands:
            root = lazy.base or lazy
            root.buffer.read = self.step_number
            node.operands.append((root.buffer, lazy.geometry))
            if root.node is not None:
                node.after.append(root.node)
        if overwritten:
            node.overwrites = [lazy.root.buffer for lazy in overwritten]
            for lazy in overwritten:
                lazy.root.view_writes += lazy.base is not None
                self._await(lazy.root, node)
        if results:
            node.results = [lazy.buffer for lazy in results]
            for lazy in results:
                lazy.buffer.born = self.step_number
                self._await(lazy, node)
        self._nodes_since_step += 1

    def _await(self, lazy: LazyTensor, node: Node) -> None:
        lazy.node = node
        self._pending.pop(id(lazy), None)  # A tensor that is written again moves to the end.
        self._pending[id(lazy)] = weakref.ref(lazy)

    def guard(self, lazy: LazyTensor) -> None:
        """The bridge's only protection for the result of a pending collective."""
        if lazy.flagged or (lazy.parent is not None and lazy.has_flagged_ancestor()):
            self.step()

    def guard_without_parents(self, lazy: LazyTensor) -> None:
        if lazy.flagged:
            self.step()

    def finish_op(self) -> None:
        """Counts one top-level operation against the limits on the size of a graph."""
        self._ops_since_step += 1
        if self.region_inputs is not None:
            return
        flags = self.flags
        if (
            flags.lazy_mode != 1
            or self._ops_since_step >= self._op_limit
            or self._nodes_since_step >= flags.max_accumulated_ops
        ):
            self.step()

    @contextlib.contextmanager
    def compiled_region(self, inputs: Iterable[LazyTensor]) -> Iterator[None]:
        outer, self.region_inputs = self.region_inputs, {lazy.operand for lazy in inputs}
        try:
            yield
        finally:
            self.step()
            self.region_inputs = outer

    def start_stage_submission(self) -> None:
        if self.flags.stage_submission:
            self._staging = True
            self._op_limit = self.flags.first_stage_ops

    def mark_step(self) -> None:
        self._staging = False
        self._op_limit = self.flags.max_compound_ops
        self.step()

    def step(self) -> None:
        if not (self._nodes_since_step or self._ops_since_step):
            return
        self._nodes_since_step = self._ops_since_step = 0
        if self._staging:
            self._op_limit = min(2 * self._op_limit, self.flags.max_compound_ops)
        live = self._live()
        nodes = self._needed_by(live)
        self._pending.clear()
        self.step_number += 1
        if not live:
            return
        for lazy in live:
            lazy.node = None
            lazy.flagged = lazy.flagged and lazy.superseded
        for node in nodes:
            node.after = []
        launch = GraphLaunch(nodes, self.flags.signal_from_graph)
        launch.inputs = self._count_inputs(launch)
        if self.capture is not None:
            launch.scratch = list(launch.results - {lazy.buffer for lazy in live})
            self.capture.append(launch)
        self.submit(launch)

    def _count_inputs(self, launch: GraphLaunch) -> int:
        """A lazy graph cuts each view from its base again, so it takes only bases. A compiled graph does that for the
        views that it makes itself, and takes each of the others as a tensor of its own."""
        if self.flags.lazy_mode:
            return len(launch.operands - launch.results)
        read = {operand for node in launch.recipe for operand in node.operands if operand[0] not in launch.results}
        if (given := self.region_inputs) is None:
            return len(read)
        cut_here = {buffer for buffer, _ in read} - {buffer for buffer, _ in read & given}
        return len(read & given) + len(cut_here)

    def submit(self, launch: GraphLaunch) -> None:
        COUNTS["inputs"] += launch.inputs
        self.count_launch(launch.key, has_recipe=bool(launch.recipe))
        if self.dry_run:
            return
        with on_host():
            self.in_flight.before(launch)
            start = time.thread_time_ns()
            launch.run()
            COUNTS["launch_cpu_ns"] += time.thread_time_ns() - start
        if self.flags.asynchronous_streams:
            self.in_flight.after(launch)

    def count_launch(self, key: int, has_recipe: bool) -> None:
        COUNTS["launches"] += 1
        COUNTS["recipes"] += has_recipe
        if key in self.compiled:
            self.cache_hits += 1
            return
        self.compiled.add(key)
        if has_recipe:
            COUNTS["new_recipes"] += 1
            self.recipe_ids.append(f"{abs(key):x}")

    def spare_pending_readers(self, buffer: DeviceBuffer) -> None:
        """Gives compute a copy of `buffer`, which the host is about to overwrite. Collectives get none."""
        if buffer.read != self.step_number:
            return
        copy = DeviceBuffer(buffer.shape, buffer.dtype, buffer.contents().clone())
        for node in self._needed_by(self._live()):
            if isinstance(node, ComputeNode):
                node.operands = [(copy if read is buffer else read, geometry) for read, geometry in node.operands]
        buffer.read = -1

    def _live(self) -> list[LazyTensor]:
        return [lazy for reference in self._pending.values() if (lazy := reference()) is not None]

    @staticmethod
    def _needed_by(live: Iterable[LazyTensor]) -> list[Node]:
        return post_order(lazy.node for lazy in live if lazy.node is not None)


DEVICE = Device()


def get_view_hash(tensor: torch.Tensor) -> int:
    if tensor.is_cpu or tensor.is_meta:
        return 0
    lazy = lazy_of(tensor)
    DEVICE.guard(lazy)
    chain = []
    while lazy.parent is not None:
        chain.append(lazy.geometry)
        lazy = lazy.parent
    return hash((*chain, lazy.shape)) % 2**63 + 1 if chain else 0
