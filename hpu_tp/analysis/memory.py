"""The analyzer's picture of device memory: which tensors share it, and who touched it last."""

from typing import NamedTuple

import msgspec

from hpu_tp.analysis.events import At, Collective, Compute, Sync, TensorId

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
    ever_stuck: bool = False  # Whether any of its tensors is worth asking.


class Tensor(msgspec.Struct, eq=False):
    number: TensorId
    buffer: Buffer
    parent: "Tensor | None" = None
    whole: bool = True
    stuck: bool = False  # A break clears the collective's flag only on what it computes, and it never computes a view.

    def is_flagged(self) -> bool:
        return self.stuck or (self.parent is None and self.buffer.flagged)

    def is_flagged_through_parents(self) -> bool:
        if not self.buffer.ever_stuck:
            return self.buffer.flagged
        if self.stuck or self.buffer.flagged:
            return True
        ancestor = self.parent
        while ancestor is not None and ancestor.parent is not None:
            if ancestor.stuck:
                return True
            ancestor = ancestor.parent
        return False
