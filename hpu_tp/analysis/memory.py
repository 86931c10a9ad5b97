"""The analyzer's picture of device memory: which tensors share it, and who touched it last."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from hpu_tp.analysis.events import At, Collective, Compute, FormId, Sync, TensorId, View
from hpu_tp.kinds import KINDS

Toucher = Compute | Collective | Sync


class Access(NamedTuple):
    what: str
    at: At


def access(event: Toucher) -> Access:
    if isinstance(event, Compute):
        return Access(event.op, event.at)
    return Access(event.kind if isinstance(event, Collective) else event.cause, event.at)


class Buffer(msgspec.Struct, eq=False, gc=False):
    """The memory of a tensor and of all its views. An epoch is the span between two breaks."""

    writer: Toucher | None = None
    permuted_by: Access | None = None
    depth: int = 0  # How many collectives, one after another, its value has waited for.
    born_epoch: int = -1
    holders: int = 1  # Live tensors and Works. With none, its pending value is never computed.
    flagged: bool = False  # A pending collective writes it.
    written_in_place: bool = False
    view_writes: int = 0
    reader: Compute | None = None  # The last one since the last write.
    read_epoch: int = -1
    unseen: bool = False
    queued_in: Collective | None = None  # The pending collective that has it as an operand.


class Tensor(msgspec.Struct, eq=False):
    number: TensorId
    buffer: Buffer
    parent: "Tensor | None" = None
    whole: bool = True
    contiguous: bool = True
    stuck: bool = False  # A break clears the collective's flag only on what it computes, and it never computes a view.
    under_stuck: bool = False  # A view that it was made from is stuck.
    form: FormId = 0
    geometry: int = 0  # Equal for views that were made in the same way.
    views: "list[Tensor] | None" = None  # Only a view lists those made from it.

    def view(self, event: View) -> "Tensor":
        whole, geometry = event.whole and self.whole, hash((self.geometry, event.form))
        view = Tensor(event.tensor, self.buffer, self, whole, event.contiguous, form=event.form, geometry=geometry)
        if self.parent is not None:
            view.under_stuck = self.stuck or self.under_stuck
            self.views = self.views or []
            self.views.append(view)
        return view

    def stick(self) -> None:
        self.stuck = True
        unvisited = [self]
        while unvisited:
            tensor = unvisited.pop()
            views, tensor.views = tensor.views or [], None
            for view in views:
                view.under_stuck = True
            unvisited += views

    def is_same(self, other: "Tensor") -> bool:
        return self.buffer is other.buffer and self.geometry == other.geometry

    def is_sent_in_place(self, event: Collective) -> bool:
        """Whether the collective reads its memory, and not a copy."""
        return self.parent is None or (self.contiguous and KINDS[event.kind].fuses_views)

    def is_flagged(self) -> bool:
        return self.stuck or (self.parent is None and self.buffer.flagged)

    def is_flagged_through_parents(self) -> bool:
        return self.stuck or self.under_stuck or self.buffer.flagged


class Op(msgspec.Struct, gc=False):
    """A node of the pending graph. A collective `computes` if the bridge adds a copy or a cast to it."""

    event: Toucher
    operands: Sequence[Tensor]
    outputs: Sequence[Buffer]
    computes: bool = True


def ops_that_run(ops: list[Op]) -> list[Op]:
    """The bridge launches only what a live tensor needs. Ask at the break."""
    needed: set[Buffer] = set()
    running = []
    for op in reversed(ops):
        for output in op.outputs:
            if output.holders or output in needed:
                running.append(op)
                needed.update([tensor.buffer for tensor in op.operands])
                break
    return running[::-1]
