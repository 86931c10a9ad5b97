"""The events that an isolated collective gives, in place of the recorded ones."""

import functools
import itertools
import math
from collections.abc import Iterator

from msgspec.structs import replace

from hpu_tp import kinds
from hpu_tp.analysis import events as ev
from hpu_tp.analysis import ops, wire
from hpu_tp.analysis.lazy_graph import LazyGraph

ISOLATE = "isolate"
_MOST_ANCESTORS = 16  # Any further one counts as an alias in use, which keeps the analysis linear.


class Isolation:
    def __init__(self, graph: LazyGraph, events: list[ev.Event]) -> None:
        self._graph = graph
        self._events = events
        self._unused_ids = itertools.count(-1, -1)  # Recorded ids are positive.
        self._owed: dict[ev.WorkId, tuple[ev.Collective, dict[ev.TensorId, ev.TensorId]]] = {}

    def issue(self, event: ev.Collective) -> Iterator[ev.Event]:
        copies = {tensor: next(self._unused_ids) for tensor in event.inputs}
        for tensor, copy in copies.items():
            yield ev.Compute(ISOLATE, (tensor,), (), (), (copy,), event.at)
        results = (
            {}
            if event.kind == kinds.ALL_GATHER_LIST
            else {tensor: copies.get(tensor) or next(self._unused_ids) for tensor in event.outputs}
        )
        for tensor, result in results.items():
            if tensor not in copies:
                yield ev.Allocate(result)
        count = math.prod(event.shape)
        cast = wire.is_cast(event, self._graph.stack)
        yield replace(
            event,
            inputs=tuple(copies.values()),
            outputs=tuple(results.get(tensor, tensor) for tensor in event.outputs),
            shape=(count,),
            dtype="float32" if cast else event.dtype,
            nbytes=wire.wire_bytes(event, self._graph.stack),
        )
        yield from (ev.Free(copy) for tensor, copy in copies.items() if tensor not in results)
        self._owed[event.work] = (event, results)

    def after_wait(self, work: ev.WorkId, position: int) -> Iterator[ev.Event]:
        """The program goes on with the result. It is copied back only where an alias must see it too."""
        if work not in self._owed:
            return
        event, results = self._owed.pop(work)
        converted = wire.is_cast(event, self._graph.stack)
        for tensor, result in results.items():
            if tensor not in self._graph.tensors:
                pass  # The program dropped it before the wait.
            elif event.kind == kinds.BROADCAST or self._has_alias_in_use(tensor, position):
                yield ev.Compute("copy_", (result,), (), (tensor,), (), event.at)
            else:
                # The verdicts must hold for a program that copies back anyway, into memory that may be permuted.
                self._graph.tensors[result].buffer.permuted_by = self._graph.tensors[tensor].buffer.permuted_by
                yield ev.Free(tensor)
                cast_back = ev.Compute(ops.CAST, (result,), (), (), (tensor,), event.at)
                yield cast_back if converted else ev.View(tensor, result, True, event.at, contiguous=True)
            yield ev.Free(result)

    def _has_alias_in_use(self, number: ev.TensorId, position: int) -> bool:
        """torch keeps a view's base alive, which makes it no alias to care about unless the program uses it again."""
        tensor = self._graph.tensors[number]
        others, ancestor = tensor.buffer.holders - 1, tensor.parent
        for _ in range(_MOST_ANCESTORS):
            if not others or ancestor is None:
                break
            others -= ancestor.number in self._graph.tensors and self._last_use.get(ancestor.number, 0) < position
            ancestor = ancestor.parent
        return others > 0

    @functools.cached_property
    def _last_use(self) -> dict[ev.TensorId, int]:
        return {tensor: position for position, event in enumerate(self._events) for tensor in ev.tensors_used(event)}
