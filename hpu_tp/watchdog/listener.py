"""Writes a rank's collectives and graph replays to its journal. It adds no break or sync, and holds no tensor."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from hpu_tp import bridge
from hpu_tp.hooks import exchange_listeners
from hpu_tp.kinds import KINDS
from hpu_tp.tracing.groups import Call, intercept_collectives, intercept_waits
from hpu_tp.tracing.locations import user_frame
from hpu_tp.watchdog.journal import Group, Journal, Stage


class JournalListener:
    def __init__(self, journal: Journal, *, watch_marks: bool) -> None:
        self._journal = journal
        self._groups: weakref.WeakKeyDictionary[Any, tuple[int | None, bool]] = weakref.WeakKeyDictionary()
        self._works: weakref.WeakKeyDictionary[Any, tuple[int, bool]] = weakref.WeakKeyDictionary()
        self._unlaunched: dict[int, list[weakref.ref[Any]]] = {}
        self._graphs: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
        self._capturing: set[int] | None = None
        self._hooks = contextlib.ExitStack()
        self._hooks.enter_context(intercept_collectives(self._on_collective))
        self._hooks.enter_context(intercept_waits(self._on_wait))
        self._hooks.enter_context(bridge.intercept_graphs(self._on_graph))
        exchange_listeners.append(self._on_exchange)
        if watch_marks:
            bridge.when_loaded(self._watch_marks)

    def _watch_marks(self) -> None:
        if bridge.state() is not bridge.State.EAGER:  # There, Dynamo would trace the listener.
            self._hooks.enter_context(bridge.intercept_marks(lambda _: self._on_break()))

    def _on_collective(self, call: Call, issue: Callable[[], Any]) -> Any:
        order, lazy = self._enter(call.group, call.kind, *_operand(call))
        if order is None:
            return issue()
        work = self._attempt(order, issue, then=Stage.RETURNED)
        if work is None:
            self._journal.advance(order, Stage.WAITED)
            return None
        self._works[work] = order, lazy
        if lazy:
            released = functools.partial(self._on_release, order)
            self._unlaunched[order] = [weakref.ref(owner, released) for owner in (work, *call.outputs)]
        return work

    def _on_exchange(self, kind: str, group: dist.ProcessGroup, run: Callable[[], Any]) -> Any:
        order, _ = self._enter(group, kind, "", ())
        return run() if order is None else self._attempt(order, run, then=Stage.WAITED)

    def _on_wait(self, work: dist.Work, wait: Callable[[], Any]) -> Any:
        if work not in self._works:
            return wait()
        order, is_a_break = self._works.pop(work)
        if is_a_break:
            self._on_break()
        self._journal.advance(order, Stage.WAITING)
        return self._attempt(order, wait, then=Stage.WAITED)

    def _enter(
        self, group: dist.ProcessGroup, kind: str, dtype: str, shape: tuple[int, ...]
    ) -> tuple[int | None, bool]:
        """The new entry's order, if the journal knows the group, and whether the group's collectives are deferred."""
        index, lazy = self._identify(group)
        if index is None:
            self._journal.beat()
            return None, lazy
        if self._capturing is not None:
            self._capturing.add(index)
        return self._journal.add(index, kind, dtype, shape, _site(), in_sequence=not KINDS[kind].pairwise), lazy

    def _attempt(self, order: int, action: Callable[[], Any], then: Stage) -> Any:
        try:
            result = action()
        except BaseException:
            self._journal.advance(order, Stage.FAILED)
            raise
        self._journal.advance(order, then)
        return result

    def _identify(self, group: dist.ProcessGroup) -> tuple[int | None, bool]:
        if group not in self._groups:
            name = dist.distributed_c10d._world.pg_names.get(group)
            if name is None:
                return None, False
            backend = str(dist.get_backend(group))
            lazy = "hccl" in backend and bridge.state() is bridge.State.LAZY_COLLECTIVES
            members = tuple(sorted(dist.get_process_group_ranks(group)))
            self._groups[group] = self._journal.index(Group(name, members, backend, lazy)), lazy
        return self._groups[group]

    def _on_break(self) -> None:
        launched = self._unlaunched
        self._unlaunched = {}
        for order in launched:
            self._journal.advance(order, Stage.FLUSHED)
        self._journal.beat()

    def _on_release(self, order: int, _reference: object) -> None:
        if order in self._unlaunched and all(owner() is None for owner in self._unlaunched[order]):
            del self._unlaunched[order]
            self._journal.advance(order, Stage.DROPPED)

    def _on_graph(self, action: str, graph: Any) -> None:
        """A replay runs no Python, so it stands in each group's sequence for the collectives that it holds."""
        self._on_break()
        if action == "capture_begin":
            self._capturing = set()
            self._graphs[graph] = self._capturing
        elif action == "capture_end":
            if self._capturing:
                self._journal.count_capture()
            self._capturing = None
        else:
            for group in self._graphs.get(graph, ()):
                self._stand_in(group, "graph replay")

    def on_step(self, group: dist.ProcessGroup) -> None:
        if (index := self._identify(group)[0]) is not None:
            self._stand_in(index, "engine step")

    def _stand_in(self, group: int, name: str) -> None:
        self._journal.advance(self._journal.add(group, name, "", (), _site(), in_sequence=True), Stage.WAITED)


def _operand(call: Call) -> tuple[str, tuple[int, ...]]:
    for tensor in call.inputs or call.outputs:
        return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)
    return "", ()


def _site() -> str:
    frame, _ = user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
