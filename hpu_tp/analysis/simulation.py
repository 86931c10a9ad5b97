"""Plays one rank's events through the model of the bridge, collecting what each step ran, and the hazards."""

import itertools
import re
from collections.abc import Callable, Collection
from typing import Any

from hpu_tp import kinds
from hpu_tp.analysis import events as ev
from hpu_tp.analysis.hazards import Hazard, Hazards
from hpu_tp.analysis.lazy_graph import Break, LazyGraph
from hpu_tp.analysis.memory import Access, Op, ops_that_run
from hpu_tp.analysis.opportunities import costly_operands
from hpu_tp.analysis.recipes import Caches, Miss
from hpu_tp.analysis.steps import Capture, GraphReplay, StepRecord, step_labels

_TOKEN_IDS = re.compile(r"int\d+\[\d+, (\d+)\]")


class Simulation:
    """Enough to rehearse the advice. `RecordedRun` adds what a report needs."""

    def __init__(self, trace: ev.Trace, labels: Collection[str]) -> None:
        self.graph = LazyGraph(trace.stack, trace.from_start, self._at_break)
        self.hazards = Hazards(trace, self.graph)
        self.steps = [StepRecord(ev.WARM_UP)]  # The first holds whatever came before any step.
        self.step_labels = labels
        self._captures: dict[int, Capture] = {}
        self._being_captured: list[Break] | None = None
        self._handlers: dict[type, Callable[[Any], None]] = {
            **self.graph.handlers,
            ev.Compute: self._compute,
            ev.Collective: self._collective,
            ev.Sync: self._sync,
            ev.Graph: self._graph,
            ev.GraphCall: self._graph_call,
            ev.Step: self._step,
            ev.End: lambda _: self.hazards.before_leaving(),
        }
        self._follows_hpu_graphs = False

    def apply(self, event: ev.Event) -> None:
        self._handlers[type(event)](event)

    def launches_by_step(self) -> list[int]:
        return [step.launches for step in self.steps]

    def _after(self, kind: type, then: Callable[[Any], None]) -> None:
        first = self._handlers[kind]

        def both(event: Any) -> None:
            first(event)
            then(event)

        self._handlers[kind] = both

    def _follow_hpu_graphs(self) -> None:
        """From the first one on, so that a program without any doesn't pay for it."""
        if self._follows_hpu_graphs:
            return
        self._follows_hpu_graphs = True
        found, free = self.hazards.hpu_graphs, self._handlers[ev.Free]
        self._handlers[ev.Free] = found.before_free
        for kind, then in (
            (ev.Free, free),
            (ev.Compute, found.after_compute),
            (ev.Allocate, found.after_allocation),
            (ev.Gap, found.after_allocation),
            (ev.Upload, found.after_upload),
            (ev.View, found.after_alias),
            (ev.Alias, found.after_alias),
            (ev.GraphMemory, found.after_memory),
            (ev.GraphReturn, found.after_return),
            (ev.Changed, found.after_change),
            (ev.Unassigned, found.after_change),
        ):
            self._after(kind, then)

    def _at_break(self, done: Break, ops: list[Op]) -> None:
        self.hazards.at_break(done, ops)
        step = self.steps[-1]
        step.entries.append(done)
        step.launches += done.launched
        if self._being_captured is not None:
            self._being_captured.append(done)

    def _compute(self, event: ev.Compute) -> None:
        self.hazards.before_compute(event)
        self.graph.apply(event)

    def _collective(self, event: ev.Collective) -> None:
        self.hazards.before_collective(event)
        self.graph.apply(event)
        self.hazards.after_collective(event)

    def _sync(self, event: ev.Sync) -> None:
        self.hazards.before_sync(event)
        self.graph.apply(event)
        self.hazards.after_sync(event)

    def _graph_call(self, event: ev.GraphCall) -> None:
        self._follow_hpu_graphs()
        self.hazards.hpu_graphs.before_call(event)
        self.graph.apply(event)

    def _graph(self, event: ev.Graph) -> None:
        self._follow_hpu_graphs()
        self.graph.apply(event)
        self.hazards.after_graph(event)
        step = self.steps[-1]
        if event.action == "capture_begin":
            self._being_captured = []
        elif event.action == "capture_end":
            breaks, self._being_captured = self._being_captured or [], None
            self._captures[event.graph] = Capture.of(breaks, step)
        elif event.graph in self._captures:
            step.add_replay(GraphReplay(self._captures[event.graph], event.time))
        else:
            step.gaps.append(Access("a replay of a graph that was captured before the recording", event.at))

    def _step(self, event: ev.Step) -> None:
        if event.label in self.step_labels:
            self.steps.append(StepRecord(event.kind, event.label))
            self.graph.start_new_chain()


class RecordedRun(Simulation):
    """The run as it was recorded."""

    def __init__(self, trace: ev.Trace) -> None:
        super().__init__(trace, step_labels(trace.events))
        self.costly_operands: dict[tuple[str, ev.At], Hazard] = {}
        self.marks_near_gaps: dict[int, Access] = {}  # By position. What was missed may lie on either side of them.
        self.replay_verdicts: dict[str, ev.ReplayVerdict] = {}
        events = trace.events if trace.stack.group == "eager" else ()
        since_first_region = set(itertools.dropwhile(lambda kind: kind is not ev.Region, map(type, events)))
        self.is_compiled = bool(since_first_region)
        self.sees_uploads = ev.Upload in since_first_region if self.is_compiled else trace.version > 1
        self._forms = trace.forms()
        self._caches = Caches(self._forms) if trace.version > 1 else None
        self._marks_in_step: list[int] = []
        self._open_gap: Access | None = None
        self._call: ev.GraphCall | None = None
        self._in_dry_run = False
        for kind, then in (
            (ev.Mark, self._note_mark),
            (ev.Gap, self._note_gap),
            (ev.Upload, self._note_upload),
            (ev.Graph, self._note_graph),
            (ev.GraphCall, self._note_call),
            (ev.GraphReturn, self._note_call),
            (ev.Region, lambda event: self.steps[-1].regions.append(event)),
            (ev.ReplayedRegions, self._note_replayed_regions),
            (ev.GuardCheck, self._note_guard_check),
            (ev.Compilation, lambda event: self.steps[-1].compilations.append(event)),
            (ev.ReplayVerdict, lambda event: self.replay_verdicts.update({event.layer: event})),
        ):
            self._after(kind, then)

    def _at_break(self, done: Break, ops: list[Op]) -> None:
        super()._at_break(done, ops)
        if done.launched and self._caches is not None and (miss := self._caches.new_recipe(ops_that_run(ops))):
            # A capture's recipes have the same cause as the capture.
            self.steps[-1].new_recipes.append(miss if self._being_captured is None else Miss(miss.later))

    def _compute(self, event: ev.Compute) -> None:
        self.hazards.before_compute(event)
        self.graph.apply(event)
        if event.op == "embedding" and not (step := self.steps[-1]).tokens:
            ids = _TOKEN_IDS.search(" ".join(self._forms[event.form]))
            step.tokens = int(ids[1]) if ids else 0

    def _collective(self, event: ev.Collective) -> None:
        self.costly_operands.update({(found.rule, found.at): found for found in costly_operands(self.graph, event)})
        super()._collective(event)
        self.steps[-1].collectives += event.on_device and event.kind != kinds.BARRIER and not self._in_dry_run

    def _step(self, event: ev.Step) -> None:
        super()._step(event)
        if event.label in self.step_labels:
            self._marks_in_step.clear()

    def _note_mark(self, event: ev.Mark) -> None:
        self._marks_in_step.append(self.hazards.position)
        if self._open_gap is not None:
            self.marks_near_gaps[self.hazards.position], self._open_gap = self._open_gap, None

    def _note_gap(self, event: ev.Gap) -> None:
        self._open_gap = Access(event.what, event.at)
        self.steps[-1].gaps.append(self._open_gap)
        self.marks_near_gaps.update(dict.fromkeys(self._marks_in_step, self._open_gap))
        self._marks_in_step.clear()

    def _note_upload(self, event: ev.Upload) -> None:
        if event.blocking:
            self.steps[-1].blocking_uploads.append(event.at)

    def _note_call(self, event: ev.GraphCall | ev.GraphReturn) -> None:
        self._call = event if isinstance(event, ev.GraphCall) else None

    def _note_graph(self, event: ev.Graph) -> None:
        self._in_dry_run = event.dry_run
        if event.action == "capture_begin":
            miss = self._call and self._caches and self._caches.new_capture(self._call)
            self.steps[-1].captures.append(miss or Miss(Access("capture", event.at)))

    def _note_replayed_regions(self, event: ev.ReplayedRegions) -> None:
        self.steps[-1].replayed_regions += event.count

    def _note_guard_check(self, event: ev.GuardCheck) -> None:
        self.steps[-1].guard_checks += 1


def observe(trace: ev.Trace) -> RecordedRun:
    observation = RecordedRun(trace)
    hazards, apply = observation.hazards, observation.apply
    for position, event in enumerate(trace.events):
        hazards.position = position
        apply(event)
    return observation
