"""Gives each mark_step line a verdict, by rehearsing the program with the verdicts applied until they settle.

A line runs many times and on every rank, and gets the most careful verdict that any of those runs needs.
"""

import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from hpu_tp import kinds
from hpu_tp.analysis import events as ev
from hpu_tp.analysis import ops, wire
from hpu_tp.analysis.hazards import RACES
from hpu_tp.analysis.lazy_graph import LazyGraph
from hpu_tp.analysis.memory import Access, Tensor, Toucher, access
from hpu_tp.analysis.rules import Judgement, judge_break, judge_operands
from hpu_tp.analysis.simulation import RecordedRun, Simulation
from hpu_tp.analysis.verdicts import CAUTION, Verdict
from hpu_tp.kinds import KINDS

Line = tuple[str, int]

_WORK = (ev.Compute, ev.Collective, ev.Mark, ev.Sync, ev.Wait, ev.Graph, ev.Gap, ev.End)
_LONGEST_OVERLAP = 512  # Events between an isolated collective and its wait. It keeps the analysis linear.
_MOST_ANCESTORS = 16  # Any further one counts as an alias in use, for the same reason.


class Ruling(NamedTuple):
    judgement: Judgement
    rank_index: int  # Whose locations the judgement refers to.


class Advice(NamedTuple):
    rulings: dict[Line, Ruling]
    rehearsals: list[Simulation]


def advise(
    traces: list[ev.Trace], recorded: list[RecordedRun], isolate_bytes: int, distrusted: Collection[str] = ()
) -> Advice:
    rulings: dict[Line, Ruling] = {}

    def rehearse(copies_back: bool) -> list[Simulation] | None:
        """None if that has changed a verdict."""
        rehearsals = [
            _Rehearsal(index, trace, recorded[index], rulings, isolate_bytes, distrusted, copies_back)
            for index, trace in enumerate(traces)
        ]
        for rehearsal in rehearsals:
            rehearsal.run()
        is_settled = all(rehearsal.followed_the_rulings() for rehearsal in rehearsals)
        return [rehearsal.simulation for rehearsal in rehearsals] if is_settled else None

    while True:
        if (simulations := rehearse(copies_back=False)) is not None:
            isolates = any(ruling.judgement.verdict == "isolate" for ruling in rulings.values())
            if not isolates or rehearse(copies_back=True):
                return Advice(rulings, simulations)


class _Rehearsal:
    """A user may copy every isolated result back, as `all_reduce_` does. With `copies_back`, only hazards count."""

    def __init__(
        self,
        index: int,
        trace: ev.Trace,
        recorded: RecordedRun,
        rulings: dict[Line, Ruling],
        isolate_bytes: int,
        distrusted: Collection[str],
        copies_back: bool,
    ) -> None:
        self.simulation = Simulation(trace, recorded.step_labels)
        self._index = index
        self._events = trace.events
        self._lines = [(location.file, location.line) for location in trace.locations()]
        self._known_hazards = recorded.hazards.found
        self._race = next((hazard for hazard in self._known_hazards.values() if hazard.rule in RACES), None)
        self._marks_near_gaps = recorded.marks_near_gaps
        self._rulings = rulings
        self._isolate_bytes = isolate_bytes
        self._distrusted = distrusted
        self._graph = self.simulation.graph
        self._copies_back = copies_back
        self._isolation = _Isolation(self._graph, trace.events, copies_back)
        self._applied: set[tuple[Line, Verdict]] = set()
        self._guard: ev.Mark | None = None  # A mark that is judged when its collective comes.
        self._last_removed: ev.Mark | None = None
        self._removed_in_epoch = -1

    def followed_the_rulings(self) -> bool:
        return all(self._verdict(line) == verdict for line, verdict in self._applied)

    def run(self) -> None:
        hazards, apply, hazards_seen = self.simulation.hazards, self.simulation.apply, 0
        for position, event in enumerate(self._events):
            hazards.position = position
            if type(event) is ev.Mark:
                self._mark(position, event)
            elif type(event) is ev.Collective:
                self._collective(position, event)
            else:
                apply(event)
                if type(event) is ev.Wait:
                    self._apply_all(self._isolation.after_wait(event.work, position))
            if len(hazards.found) > hazards_seen:
                self._blame_new_hazards(len(hazards.found) - hazards_seen)
                hazards_seen = len(hazards.found)

    def _apply_all(self, events: Iterable[ev.Event]) -> None:
        for event in events:
            self.simulation.apply(event)

    def _verdict(self, line: Line) -> Verdict:
        return self._rulings[line].judgement.verdict if line in self._rulings else "drop"

    def _rule(self, mark: ev.Mark, judgement: Judgement) -> Verdict:
        line = self._lines[mark.at]
        if self._copies_back and judgement.rule != "exposes-hazard":
            return self._verdict(line)
        if self._race and judgement.verdict != "keep" and judgement.rule != "nothing-pending":
            judgement = Judgement("hides-race", self._race.conflict)
        standing = self._rulings.get(line)
        if judgement.rule in self._distrusted:
            judgement = judgement._replace(distrusted=True)
        if (
            standing is None
            or standing.judgement == Judgement("nothing-pending")
            or CAUTION[judgement.verdict] > CAUTION[standing.judgement.verdict]
        ):
            self._rulings[line] = Ruling(judgement, self._index)
        return self._verdict(line)

    def _mark(self, position: int, mark: ev.Mark) -> None:
        graph = self._graph
        following = self._following_work(position)
        if graph.stack.group in ("none", "eager"):
            self._rule(mark, Judgement("not-lazy"))
        elif position in self._marks_near_gaps:
            self._rule(mark, Judgement("trace-gap", (Access("mark_step", mark.at), self._marks_near_gaps[position])))
        elif graph.staged_by is not None:
            self._rule(mark, Judgement("stage-submission", (graph.staged_by, Access("mark_step", mark.at))))
        elif isinstance(following, ev.Collective) and following.on_device and KINDS[following.kind].examined:
            self._guard = mark
            return
        else:
            self._rule(mark, self._judge_lone_mark(following))
        if self._verdict(self._lines[mark.at]) == "keep":
            self.simulation.apply(mark)

    def _following_work(self, position: int) -> ev.Event | None:
        later = (self._events[index] for index in range(position + 1, len(self._events)))
        return next((event for event in later if isinstance(event, _WORK)), None)

    def _judge_lone_mark(self, following: ev.Event | None) -> Judgement:
        graph = self._graph
        if not graph.has_work():
            return Judgement("nothing-pending")
        earlier = graph.queued[0].event if graph.queued else graph.last_work
        conflict = tuple(access(event) for event in (earlier, following) if isinstance(event, Toucher))
        if isinstance(following, ev.Mark | ev.Wait):
            conflict += (Access("mark_step" if isinstance(following, ev.Mark) else "wait", following.at),)
        if graph.queued:
            return Judgement("flushes-collective", conflict)
        guards = isinstance(following, ev.Collective) and following.on_device and following.kind != kinds.BARRIER
        return Judgement("unexamined-collective" if guards else "not-a-guard", conflict)

    def _collective(self, position: int, event: ev.Collective) -> None:
        guard, self._guard = self._guard, None
        if guard is None:
            self._check_unguarded(event)
            self.simulation.apply(event)
            return
        verdict = self._rule(guard, self._judge_guard(position, event))
        if verdict == "isolate" and (obstacle := self._obstacle_to_isolating(position, event)):
            verdict = self._rule(guard, obstacle)
        self._applied.add((self._lines[guard.at], verdict))
        if verdict == "keep":
            self.simulation.apply(guard)
        elif self._graph.has_work() or verdict == "isolate":
            self._last_removed, self._removed_in_epoch = guard, self._graph.epoch
        self._apply_all(self._isolation.issue(event) if verdict == "isolate" else (event,))

    def _judge_guard(self, position: int, event: ev.Collective) -> Judgement:
        graph = self._graph
        if graph.stack.group == "direct":
            return Judgement("direct-group")
        writes_view = event.kind != kinds.ALL_GATHER_LIST and any(
            graph.tensors[tensor].parent for tensor in event.outputs
        )
        if not graph.has_work() and not writes_view:
            return Judgement("nothing-pending")
        if event.kind == kinds.ALL_GATHER_LIST and any(graph.tensors[row].buffer.queued_in for row in event.outputs):
            return Judgement("flushes-collective", (access(graph.queued[0].event), access(event)))
        judgement = judge_break(graph, *self._operands(event), access(event))
        if judgement.verdict == "keep":
            return Judgement("same-break") if graph.cause_of_break_before(event) else judgement
        dirty = self._converted(event) if judgement.verdict == "drop" else judgement
        if dirty is None:
            return judgement
        obstacle = self._obstacle_to_isolating(position, event)
        if obstacle is not None and obstacle.rule == "used-before-wait":
            if graph.cause_of_break_before(event) is not None:
                return Judgement("same-break")
            if not graph.stack.signal_from_graph and self._judge_operands(event, readers_matter=False) is None:
                return Judgement("ordered-reader")
        return obstacle or dirty

    def _operands(self, event: ev.Collective) -> tuple[list[Tensor], list[Tensor]]:
        """All of them, and those that it overwrites. A gather into a list writes to a temporary."""
        tensors = self._graph.tensors
        outputs = [] if event.kind == kinds.ALL_GATHER_LIST else [tensors[tensor] for tensor in event.outputs]
        return [tensors[tensor] for tensor in event.inputs] + outputs, outputs

    def _judge_operands(self, event: ev.Collective, readers_matter: bool) -> Judgement | None:
        operands, outputs = self._operands(event)
        dirty = judge_operands(self._graph, operands, outputs if readers_matter else (), access(event))
        return dirty or self._converted(event)

    def _converted(self, event: ev.Collective) -> Judgement | None:
        if wire.is_cast(event, self._graph.stack) or wire.is_padded(event):
            return Judgement("converted-operand", (Access(event.dtype, event.at), access(event)))
        return None

    def _obstacle_to_isolating(self, position: int, event: ev.Collective) -> Judgement | None:
        """Isolating takes a copy, and hands the result over only at the wait."""
        tensors = self._graph.tensors
        if event.nbytes > self._isolate_bytes:
            return Judgement("too-large", (access(tensors[event.inputs[0]].buffer.writer or event), access(event)))
        outputs = {tensors[tensor].buffer for tensor in event.outputs}
        for index in range(position + 1, min(position + _LONGEST_OVERLAP, len(self._events))):
            later = self._events[index]
            if type(later) is ev.Wait and later.work == event.work:
                return None
            if any(tensor in tensors and tensors[tensor].buffer in outputs for tensor in ev.tensors_used(later)):
                use = access(later) if isinstance(later, Toucher) else Access("a new alias", event.at)
                return Judgement("used-before-wait", (access(event), use))
        return Judgement("used-before-wait", (access(event), Access("no wait nearby", event.at)))

    def _check_unguarded(self, event: ev.Collective) -> None:
        """A collective with no mark of its own may rely on one that was removed before an earlier, unwaited one."""
        graph = self._graph
        if self._last_removed is not None and self._removed_in_epoch == graph.epoch and event.on_device:
            dirty = self._judge_operands(event, readers_matter=graph.stack.signal_from_graph)
            if dirty is not None and graph.cause_of_break_before(event) is None:
                self._rule(self._last_removed, Judgement("exposes-hazard", dirty.conflict))

    def _blame_new_hazards(self, count: int) -> None:
        found = self.simulation.hazards.found
        for key, _ in zip(reversed(found), range(count), strict=False):
            known = self._known_hazards.get(key)
            is_new = known is None or known.is_certain != found[key].is_certain
            if is_new and self._last_removed is not None:
                self._rule(self._last_removed, Judgement("exposes-hazard", found[key].conflict))


class _Isolation:
    """The events that an isolated collective gives, in place of the recorded ones."""

    def __init__(self, graph: LazyGraph, events: list[ev.Event], copies_back: bool) -> None:
        self._graph = graph
        self._events = events
        self._copies_back = copies_back
        self._unused_ids = itertools.count(-1, -1)  # Recorded ids are positive.
        self._owed: dict[ev.WorkId, tuple[ev.Collective, dict[ev.TensorId, ev.TensorId]]] = {}

    def issue(self, event: ev.Collective) -> Iterator[ev.Event]:
        copies = {tensor: next(self._unused_ids) for tensor in event.inputs}
        for tensor, copy in copies.items():
            yield ev.Compute("isolate", (tensor,), (), (), (copy,), event.at)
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
            elif self._copies_back or event.kind == kinds.BROADCAST or self._has_alias_in_use(tensor, position):
                yield ev.Compute("copy_", (result,), (), (tensor,), (), event.at)
            else:
                # A program may copy only some results back, into memory that may be permuted.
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
