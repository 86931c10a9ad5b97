"""Predicts, from events alone, where the bridge breaks the lazy graph and which breaks launch something."""

from collections.abc import Callable
from typing import Any, NamedTuple

from hpu_tp import kinds
from hpu_tp.analysis import events as ev
from hpu_tp.analysis import ops, wire
from hpu_tp.analysis.memory import Access, Buffer, Op, Tensor, Toucher, access
from hpu_tp.kinds import KINDS

_FIRST_STAGE_OPS = 10
_RESULT_USED = "use of a collective's result"
_BEFORE_THE_RECORDING = Access("an op before the recording", 0)


class Queued(NamedTuple):
    """A collective that has been issued and not yet launched."""

    event: ev.Collective
    inputs: list[Buffer]
    outputs: list[Buffer]
    depth: int


class Break(NamedTuple):
    cause: str
    at: ev.At
    time: ev.Microseconds
    launched: bool
    ops: int
    collectives: tuple[Queued, ...]


OnBreak = Callable[[Break, list[Op]], None]


class LazyGraph:
    def __init__(self, stack: ev.Stack, from_start: bool, on_break: OnBreak = lambda done, launched: None) -> None:
        self.stack = stack
        self.tensors: dict[ev.TensorId, Tensor] = {}
        self.pending: set[Buffer] = set()
        self.queued: list[Queued] = []
        self.epoch = 0
        self.last_work: Toucher | None = None
        self.staged_by: Access | None = None
        self._unseen_work = not from_start
        self._any_stuck = False  # Otherwise only a queued collective flags anything.
        self._on_break = on_break
        self._works: dict[ev.WorkId, list[Buffer]] = {}
        self._ops: list[Op] = []
        self._computed = 0
        self._staged_ops = 0
        self._stage_limit = 0
        self._time = 0
        self._deepest = 0
        self._depth_floor = 0

    def apply(self, event: Any) -> None:
        match type(event):  # Class patterns take several times as long.
            case ev.Compute:
                self.compute(event)
            case ev.Free:
                self._let_go(self.tensors.pop(event.tensor).buffer)
            case ev.View:
                self.view(event)
            case ev.Allocate:
                self.tensors[event.tensor] = Tensor(event.tensor, Buffer())
            case ev.Unseen:
                permuted_by = _BEFORE_THE_RECORDING if event.may_be_permuted else None
                self.tensors[event.tensor] = Tensor(event.tensor, Buffer(unseen=True, permuted_by=permuted_by))
            case ev.Alias:
                self.tensors[event.tensor] = self.tensors[event.source]
                self.tensors[event.tensor].buffer.holders += 1
            case ev.Release:
                for buffer in self._works.pop(event.work, ()):
                    self._let_go(buffer)
            case ev.Gap:
                # What was missed may be pending still, and may have read the result of any collective so far.
                self._unseen_work = True
                self.start_new_chain()
            case ev.GraphCall:
                # The wrapper looks at each argument to make its key.
                if any(self.tensors[tensor].is_flagged_through_parents() for tensor in event.arguments if tensor):
                    self._break(_RESULT_USED, event.at)
            case ev.Mark | ev.Sync | ev.Collective | ev.Wait | ev.Graph:
                self._apply_timed(event)

    def _apply_timed(self, event: Any) -> None:
        self._time = event.time
        match type(event):
            case ev.Mark:
                self.staged_by = None
                self._break("mark_step", event.at)
            case ev.Sync:
                self._sync(event)
            case ev.Collective if event.on_device:
                self._collective(event)
            case ev.Wait if self.stack.group == "lazy":
                self._break("wait", event.at)
            case ev.Graph:
                self._break(event.action.replace("_", " "), event.at)
                self.start_new_chain()

    def has_work(self) -> bool:
        return self.stack.group in ("lazy", "direct") and (bool(self.pending) or self._unseen_work)

    def start_new_chain(self) -> None:
        """Later collectives cannot share a launch with earlier ones, whatever they read."""
        self._depth_floor = self._deepest

    def _break(self, cause: str, at: ev.At) -> None:
        self._on_break(Break(cause, at, self._time, self.has_work(), self._computed, tuple(self.queued)), self._ops)
        if self.staged_by is not None and (self._staged_ops or self.queued):
            self._stage_limit *= 2
        for queued in self.queued:
            for buffer in queued.outputs:
                buffer.flagged, buffer.queued_in = False, None
            for buffer in queued.inputs:
                buffer.queued_in = None
        self.queued.clear()
        self.pending.clear()
        self._unseen_work = False
        self._ops = []
        self._computed = self._staged_ops = 0
        self.epoch += 1

    def view(self, event: ev.View) -> None:
        parent = self.tensors[event.parent]
        if parent.is_flagged_through_parents():
            self._break(_RESULT_USED, event.at)
        parent.buffer.holders += 1
        self.tensors[event.tensor] = parent.view(event)
        if self.staged_by is not None:
            self._count_staged_op(event.at)

    def _let_go(self, buffer: Buffer) -> None:
        buffer.holders -= 1
        if not buffer.holders:
            self.pending.discard(buffer)

    def copies_to_itself(self, event: ev.Compute) -> bool:
        return (
            event.op == "copy_" and bool(event.reads) and self.tensors[event.reads[0]] is self.tensors[event.writes[0]]
        )

    def is_guarded(self, event: ev.Compute) -> bool:
        """Whether the bridge notices that this op touches a collective's result. It misses some views."""
        tensors = self.tensors
        if event.op == "copy_":
            return any(tensors[source].is_flagged() for source in event.reads)
        for tensor in event.reads + event.writes:
            if tensors[tensor].is_flagged_through_parents():
                return True
        return any(tensors[tensor].is_flagged() for tensor in event.listed) if event.listed else False

    def compute(self, event: ev.Compute) -> None:
        if self.copies_to_itself(event):
            return
        if (self.queued or self._any_stuck) and self.is_guarded(event):
            self._break(_RESULT_USED, event.at)
        if event.op == ops.MASK_WRITE:
            self._find_masked_indices(event)
        permuted_by, depth = None, 0
        operands = [self.tensors[tensor] for tensor in event.reads + event.listed + event.writes]
        outputs = []
        for operand in operands:
            buffer = operand.buffer
            buffer.reader, buffer.read_epoch = event, self.epoch
            permuted_by = permuted_by or buffer.permuted_by
            if buffer.depth > depth:
                depth = buffer.depth
        if self.stack.output_permute and ops.is_layout_sensitive(event.op):
            permuted_by = access(event)
        elif event.op in ops.MATMULS:
            permuted_by = None
        for tensor in event.results:
            buffer = Buffer(event, permuted_by, depth, self.epoch)
            self.tensors[tensor] = Tensor(tensor, buffer)
            self.pending.add(buffer)
            outputs.append(buffer)
        for tensor in event.writes:
            buffer = self._write(self.tensors[tensor], event)
            buffer.permuted_by, buffer.depth = buffer.permuted_by or permuted_by, depth
            outputs.append(buffer)
        self.last_work = event
        self._ops.append(Op(event, operands, outputs))
        self._computed += 1
        if event.op in ops.DATA_DEPENDENT:
            self._break("data-dependent shape", event.at)
            self.staged_by, self._stage_limit = access(event), _FIRST_STAGE_OPS
        elif self.staged_by is not None:
            self._count_staged_op(event.at)

    def _find_masked_indices(self, event: ev.Compute) -> None:
        """The bridge breaks the graph, launches a `nonzero` of its own, and leaves the write itself pending."""
        self._break("data-dependent shape", event.at)
        self._unseen_work, self._computed = True, 1
        self._break("data-dependent shape", event.at)
        self.staged_by, self._stage_limit = access(event), _FIRST_STAGE_OPS

    def _count_staged_op(self, at: ev.At) -> None:
        self._staged_ops += 1
        if self._staged_ops >= self._stage_limit:
            self._break("stage submission", at)

    def _write(self, tensor: Tensor, event: Toucher) -> Buffer:
        buffer = tensor.buffer
        buffer.writer, buffer.written_in_place, buffer.reader = event, True, None
        buffer.view_writes += tensor.parent is not None
        self.pending.add(buffer)
        return buffer

    def _sync(self, event: ev.Sync) -> None:
        if event.cause == "stream":
            self.staged_by = None
        tensor = None if event.tensor is None else self.tensors[event.tensor]
        if tensor is not None and tensor.parent is not None and event.cause == "upload":
            if tensor.is_flagged():
                self._break(_RESULT_USED, event.at)
            self._ops.append(Op(event, [tensor], [self._write(tensor, event)]))
            return
        if tensor is None or event.cause == "item" or tensor.stuck or tensor.buffer in self.pending:
            self._break(event.cause, event.at)
        if tensor and event.cause == "strided download" and self.stack.group != "eager":
            # The view is gathered in a launch of its own, which leaves other work pending.
            self._on_break(
                Break("gathering a view", event.at, event.time, True, 1, ()), [Op(event, [tensor], [Buffer()])]
            )
        if tensor is not None and event.cause == "upload":
            tensor.buffer.writer = event
        elif event.cause == "synchronize" or event.cause in ev.HOST_READS:
            self.start_new_chain()

    def _collective(self, event: ev.Collective) -> None:
        if self.stack.group != "lazy":
            self._unqueued_collective(event)
        elif event.kind == kinds.BARRIER:
            self._break("barrier", event.at)
        else:
            inputs = [self.tensors[tensor] for tensor in event.inputs]
            outputs = [self.tensors[tensor] for tensor in event.outputs]
            self._works[event.work] = held = [tensor.buffer for tensor in outputs or inputs]
            for buffer in held:
                buffer.holders += 1
            self._queue(event, inputs, outputs)

    def _unqueued_collective(self, event: ev.Collective) -> None:
        """The other two groups run a collective at once, the direct one after a break."""
        if self.stack.group == "direct" and event.kind != kinds.BARRIER:
            self._break("direct collective", event.at)
        for tensor in event.outputs:
            buffer = self.tensors[tensor].buffer
            buffer.writer = event
            if wire.is_cast(event, self.stack):
                self.pending.add(buffer)

    def _queue(self, event: ev.Collective, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        cast = wire.is_cast(event, self.stack)
        through_temporary = cast or event.kind == kinds.ALL_GATHER_LIST
        if cause := self.cause_of_break_before(event):
            self._break(cause, event.at)
        depth = 1 + max([self._depth_floor, *(tensor.buffer.depth for tensor in inputs)])
        self._deepest = max(self._deepest, depth)
        direct = [] if through_temporary else [tensor for tensor in outputs or inputs if tensor.parent is None]
        copied = [tensor for tensor in outputs if tensor not in direct]
        written = [tensor.buffer for tensor in direct] or [Buffer()]
        read = [] if cast else [tensor.buffer for tensor in inputs if tensor.is_sent_in_place(event)]
        self.queued.append(Queued(event, read, written, depth))
        self.pending.update(written)
        copies = through_temporary or len(read) < len(inputs)
        self._ops.append(Op(event, inputs + direct, written, copies))
        for buffer in read + written:
            buffer.queued_in = event
        self.last_work = event
        for tensor in direct:
            buffer = tensor.buffer
            buffer.writer, buffer.reader, buffer.depth = event, None, depth
            # After two writes through views, the flag lands on a version that is never computed.
            buffer.flagged, tensor.stuck = buffer.view_writes < 2, False
            if not buffer.flagged:
                self._stick(tensor)
        if copied:
            self._break("cast back" if cast else "copy back", event.at)
            for tensor in copied:
                self._write(tensor, event).depth = depth
                self._ops.append(Op(event, [tensor], [tensor.buffer]))
                if not through_temporary:
                    self._stick(tensor)
        if KINDS[event.kind].breaks_after:
            self._break(event.kind, event.at)
        elif wire.is_padded(event) and KINDS[event.kind].padded:
            self._break("padding", event.at)
            if event.kind == kinds.ALL_GATHER and len(event.ranks) > 1:  # The rows are then moved over their padding.
                self._write(outputs[0], event)
                self._break("padding", event.at)

    def _stick(self, tensor: Tensor) -> None:
        tensor.stick()
        self._any_stuck = True

    def cause_of_break_before(self, event: ev.Collective) -> str | None:
        """Why the lazy group would break the graph by itself before it queues this collective, if it would."""
        cast = wire.is_cast(event, self.stack)
        inputs = [self.tensors[tensor] for tensor in event.inputs]
        outputs = [self.tensors[tensor] for tensor in event.outputs]
        checked = outputs if event.kind == kinds.REDUCE_SCATTER else inputs + outputs
        if any(tensor.is_flagged_through_parents() if cast else tensor.is_flagged() for tensor in checked):
            return _RESULT_USED
        if event.kind == kinds.SEND and inputs[0].buffer in self.pending:
            return "send"
        if wire.is_padded(event) and KINDS[event.kind].padded and (inputs or outputs)[0].buffer in self.pending:
            return "padding"
        if (
            not cast
            and event.kind not in (kinds.REDUCE_SCATTER, kinds.REDUCE_SCATTER_LIST)
            and any(tensor.parent for tensor in inputs)
        ):
            return "view operand"
        return None
