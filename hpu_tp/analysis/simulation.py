"""Plays one rank's events through the model of the bridge, collecting what each step ran, and the hazards."""

import itertools
import re
from collections.abc import Collection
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

    def apply(self, event: Any) -> None:
        graph, hazards = self.graph, self.hazards
        match type(event):
            case ev.Compute:
                hazards.before_compute(event)
                graph.compute(event)
            case ev.Free:
                if hazards.hpu_graphs.are_used:
                    hazards.hpu_graphs.before_free(event)
                graph.apply(event)
            case ev.View:
                graph.view(event)
            case ev.Collective:
                hazards.before_collective(event)
                graph.apply(event)
                hazards.after_collective(event)
            case ev.Sync:
                hazards.before_sync(event)
                graph.apply(event)
                hazards.after_sync(event)
            case ev.GraphCall:
                hazards.hpu_graphs.before_call(event)
                graph.apply(event)
            case ev.Graph:
                graph.apply(event)
                hazards.after_graph(event)
                self._follow_graph(event)
            case ev.Step if event.label in self.step_labels:
                self.steps.append(StepRecord(event.kind, event.label))
                graph.start_new_chain()
            case ev.End:
                hazards.before_leaving()
            case _:
                graph.apply(event)
        if hazards.hpu_graphs.are_used:
            hazards.hpu_graphs.after(event)

    def launches_by_step(self) -> list[int]:
        return [step.launches for step in self.steps]

    def _at_break(self, done: Break, ops: list[Op]) -> None:
        self.hazards.at_break(done, ops)
        step = self.steps[-1]
        step.entries.append(done)
        step.launches += done.launched
        if self._being_captured is not None:
            self._being_captured.append(done)

    def _follow_graph(self, event: ev.Graph) -> None:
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


class RecordedRun(Simulation):
    """The whole run, played as it was recorded."""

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
        for position, event in enumerate(trace.events):
            self.hazards.position = position
            if type(event) is ev.Collective:
                self.costly_operands.update({(one.rule, one.at): one for one in costly_operands(self.graph, event)})
            self.apply(event)
            self._note(event, self.steps[-1])

    def _at_break(self, done: Break, ops: list[Op]) -> None:
        super()._at_break(done, ops)
        if done.launched and self._caches is not None and (miss := self._caches.new_recipe(ops_that_run(ops))):
            # A capture's recipes have the same cause as the capture.
            self.steps[-1].new_recipes.append(miss if self._being_captured is None else Miss(miss.later))

    def _note(self, event: Any, step: StepRecord) -> None:
        match type(event):
            case ev.Free | ev.View:
                pass  # They are most of a trace.
            case ev.Compute:
                if event.op == "embedding" and not step.tokens:
                    ids = _TOKEN_IDS.search(" ".join(self._forms[event.form]))
                    step.tokens = int(ids[1]) if ids else 0
            case ev.Collective if event.on_device and event.kind != kinds.BARRIER and not self._in_dry_run:
                step.collectives += 1
            case ev.Step if event.label in self.step_labels:
                self._marks_in_step.clear()
            case ev.Mark:
                self._marks_in_step.append(self.hazards.position)
                if self._open_gap is not None:
                    self.marks_near_gaps[self.hazards.position] = self._open_gap
                    self._open_gap = None
            case ev.Gap:
                self._open_gap = Access(event.what, event.at)
                step.gaps.append(self._open_gap)
                self.marks_near_gaps.update(dict.fromkeys(self._marks_in_step, self._open_gap))
                self._marks_in_step.clear()
            case ev.Upload if event.blocking:
                step.blocking_uploads.append(event.at)
            case ev.GraphCall:
                self._call = event
            case ev.GraphReturn:
                self._call = None
            case ev.Graph:
                self._in_dry_run = event.dry_run
                if event.action == "capture_begin":
                    miss = self._call and self._caches and self._caches.new_capture(self._call)
                    step.captures.append(miss or Miss(Access("capture", event.at)))
            case ev.Region:
                step.regions.append(event)
            case ev.ReplayedRegions:
                step.replayed_regions += event.count
            case ev.GuardCheck:
                step.guard_checks += 1
            case ev.Compilation:
                step.compilations.append(event)
            case ev.ReplayVerdict:
                self.replay_verdicts[event.layer] = event
