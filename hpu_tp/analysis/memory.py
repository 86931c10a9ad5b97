"""The analyzer's picture of device memory: which tensors share it, and who touched it last."""

from typing import NamedTuple

from hpu_tp.analysis.events import At, Collective, Compute, Sync, TensorId

Toucher = Compute | Collective | Sync


class Access(NamedTuple):
    what: str
    at: At


def access(event: Toucher) -> Access:
    if isinstance(event, Compute):
        return Access(event.op, event.at)
    return Access(event.kind if isinstance(event, Collective) else event.cause, event.at)


class Buffer:
    """The memory of a tensor and of all its views. An epoch is the span between two breaks."""

    __slots__ = (
        "born_epoch",
        "depth",
        "flagged",
        "holders",
        "permuted_by",
        "read_epoch",
        "reader",
        "unseen",
        "view_writes",
        "writer",
        "written_in_place",
    )

    def __init__(self) -> None:
        self.holders = 1  # Live tensors and Works. With none, its pending value is never computed.
        self.flagged = False  # A pending collective writes it.
        self.writer: Toucher | None = None
        self.written_in_place = False
        self.view_writes = 0
        self.reader: Compute | None = None  # The last one since the last write.
        self.read_epoch = self.born_epoch = -1
        self.permuted_by: Access | None = None
        self.unseen = False
        self.depth = 0  # How many collectives, one after another, its value has waited for.


class Tensor:
    __slots__ = ("buffer", "number", "parent", "stuck", "whole")

    def __init__(self, number: TensorId, buffer: Buffer, parent: "Tensor | None" = None, whole: bool = True) -> None:
        self.number = number
        self.buffer = buffer
        self.parent = parent
        self.whole = whole
        # A break clears the collective's flag only on what it computes, and it never computes a view.
        self.stuck = False

    def is_flagged(self) -> bool:
        return self.stuck or (self.parent is None and self.buffer.flagged)

    def is_flagged_through_parents(self) -> bool:
        if self.stuck or self.buffer.flagged:
            return True
        ancestor = self.parent
        while ancestor is not None and ancestor.parent is not None:
            if ancestor.stuck:
                return True
            ancestor = ancestor.parent
        return False
