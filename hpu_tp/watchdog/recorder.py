"""Writes a rank's collectives and graph replays to its journal. It adds no break or sync, and holds no tensor."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from hpu_tp import bridge
from hpu_tp.hooks import when_imported
from hpu_tp.tracing.groups import Call, intercept_collectives
from hpu_tp.tracing.locations import user_frame
from hpu_tp.watchdog.journal import Group, Journal, Stage

_COMMUNICATOR_MODULE = "hpu_tp.collectives.communicator"


class Recorder:
    def __init__(self, journal: Journal, *, watch_marks: bool) -> None:
        self._journal = journal
        self._groups: weakref.WeakKeyDictionary[Any, tuple[int | None, bool]] = weakref.WeakKeyDictionary()
        self._works: weakref.WeakKeyDictionary[Any, tuple[int, bool]] = weakref.WeakKeyDictionary()
        self._waits: dict[type, Callable[..., Any]] = {}
        self._unlaunched: dict[int, list[weakref.ref[Any]]] = {}
        self._graphs: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
        self._capturing: set[int] | None = None
        self._hooks = contextlib.ExitStack()
        self._hooks.enter_context(intercept_collectives(self._around))
        self._hooks.enter_context(bridge.intercept_graphs(self._on_graph))
        when_imported(_COMMUNICATOR_MODULE, self._watch_dicts)
        if watch_marks:
            bridge.when_loaded(self._watch_marks)

    def _watch_dicts(self) -> None:
        """`broadcast_dict` has routes that bypass the process group, so the call itself counts as a collective."""
        communicator_class = sys.modules[_COMMUNICATOR_MODULE].Communicator
        broadcast_dict = communicator_class.broadcast_dict

        @functools.wraps(broadcast_dict)
        def reported_broadcast_dict(communicator: Any, *args: Any, **kwargs: Any) -> Any:
            results = []  # `_around` would take a returned value for a Work.
            call = Call("broadcast_dict", communicator.group, [], [], ())
            self._around(call, lambda: results.append(broadcast_dict(communicator, *args, **kwargs)))
            return results.pop()

        communicator_class.broadcast_dict = reported_broadcast_dict

    def _watch_marks(self) -> None:
        if bridge.state() is not bridge.State.EAGER:  # There, Dynamo would trace the listener.
            self._hooks.enter_context(bridge.intercept_marks(lambda _: self._on_break()))

    def _around(self, call: Call, issue: Callable[[], Any]) -> Any:
        group, lazy = self._identify(call.group)
        if group is None:
            self._journal.beat()
            return issue()
        if self._capturing is not None:
            self._capturing.add(group)
        in_sequence = call.kind not in ("send", "recv")
        order = self._journal.add(group, call.kind, *_operand(call), _site(), in_sequence=in_sequence)
        work = self._attempt(order, issue)
        self._journal.advance(order, Stage.WAITED if work is None else Stage.RETURNED)
        if work is not None:
            self._follow(work, order, lazy)
            if lazy:
                released = functools.partial(self._on_release, order)
                self._unlaunched[order] = [weakref.ref(owner, released) for owner in (work, *call.outputs)]
        return work

    def _attempt(self, order: int, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except BaseException:
            self._journal.advance(order, Stage.FAILED)
            raise

    def _identify(self, group: dist.ProcessGroup) -> tuple[int | None, bool]:
        """The group's index in the journal, if torch.distributed knows it, and whether its collectives are deferred."""
        if group not in self._groups:
            name = dist.distributed_c10d._world.pg_names.get(group)
            if name is None:
                return None, False
            backend = str(dist.get_backend(group))
            lazy = "hccl" in backend and bridge.state() is bridge.State.LAZY_COLLECTIVES
            members = tuple(sorted(dist.get_process_group_ranks(group)))
            self._groups[group] = self._journal.index(Group(name, members, backend, lazy)), lazy
        return self._groups[group]

    def _follow(self, work: Any, order: int, lazy: bool) -> None:
        """Has `work.wait()` reported. The caller must get the backend's own Work, so its class is what changes."""
        self._works[work] = order, lazy
        wait = type(work).wait
        if self._waits.get(type(work)) is wait:
            return

        @functools.wraps(wait)
        def reported_wait(waited: Any, *args: Any, **kwargs: Any) -> Any:
            if waited not in self._works:
                return wait(waited, *args, **kwargs)
            waited_order, is_a_break = self._works.pop(waited)
            if is_a_break:
                self._on_break()
            self._journal.advance(waited_order, Stage.WAITING)
            result = self._attempt(waited_order, lambda: wait(waited, *args, **kwargs))
            self._journal.advance(waited_order, Stage.WAITED)
            return result

        self._waits[type(work)] = type(work).wait = reported_wait

    def _on_break(self) -> None:
        launched, self._unlaunched = self._unlaunched, {}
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
            self._capturing = self._graphs[graph] = set()
        elif action == "capture_end":
            if self._capturing:
                self._journal.count_capture()
            self._capturing = None
        else:
            for group in self._graphs.get(graph, ()):
                order = self._journal.add(group, "graph replay", "", (), _site(), in_sequence=True)
                self._journal.advance(order, Stage.WAITED)


def _operand(call: Call) -> tuple[str, tuple[int, ...]]:
    for tensor in call.inputs or call.outputs:
        return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)
    return "", ()


def _site() -> str:
    frame, _ = user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
