"""Plays one rank's events through the model of the bridge, collecting its breaks by step, and its hazards."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from hpu_tp.analysis import events as ev
from hpu_tp.analysis.hazards import Hazard, Hazards
from hpu_tp.analysis.lazy_graph import Break, LazyGraph
from hpu_tp.analysis.opportunities import costly_operands


class Capture(NamedTuple):
    """The breaks of a captured graph, which every replay repeats."""

    breaks: list[Break]
    launches: int


class Replay(NamedTuple):
    capture: Capture
    time: ev.Microseconds


class Simulation:
    def __init__(self, trace: ev.Trace) -> None:
        self.graph = LazyGraph(trace.stack, trace.from_start, self._at_break)
        self.hazards = Hazards(self.graph)
        self.steps: list[list[Break | Replay]] = [[]]  # The first holds whatever came before any step.
        self.costly_operands: dict[tuple[str, ev.At], Hazard] = {}
        self._step_label = _step_label(trace.events)
        self._captures: dict[int, Capture] = {}
        self._being_captured: list[Break] | None = None
        self._handlers: dict[type, Callable[[Any], None]] = {
            **self.graph.handlers,
            ev.Compute: self._compute,
            ev.Collective: self._collective,
            ev.Sync: self._sync,
            ev.Graph: self._graph,
            ev.Step: self._step,
            ev.End: lambda _: self.hazards.at_end(),
        }

    def apply(self, event: ev.Event) -> None:
        self._handlers[type(event)](event)

    def launches_by_step(self) -> list[int]:
        return [
            sum(entry.capture.launches if isinstance(entry, Replay) else entry.launched for entry in step)
            for step in self.steps
        ]

    def typical_step(self) -> int:
        """The last step with the median number of launches, so that warm-up and capture don't count."""
        launches = self.launches_by_step()
        if len(launches) == 1:
            return 0
        median = sorted(launches[1:])[(len(launches) - 2) // 2]
        return len(launches) - 1 - launches[::-1].index(median)

    def breaks_of(self, step: int) -> Iterator[Break]:
        for entry in self.steps[step]:
            yield from entry.capture.breaks if isinstance(entry, Replay) else (entry,)

    def _at_break(self, done: Break) -> None:
        self.hazards.at_break(done)
        self.steps[-1].append(done)
        if self._being_captured is not None:
            self._being_captured.append(done)

    def _compute(self, event: ev.Compute) -> None:
        self.hazards.before_compute(event)
        self.graph.apply(event)
        self.hazards.after_compute(event)

    def _collective(self, event: ev.Collective) -> None:
        self.hazards.before_collective(event)
        self.costly_operands.update({(found.rule, found.at): found for found in costly_operands(self.graph, event)})
        self.graph.apply(event)
        self.hazards.after_collective(event)

    def _sync(self, event: ev.Sync) -> None:
        self.hazards.before_sync(event)
        self.graph.apply(event)
        self.hazards.after_sync(event)

    def _graph(self, event: ev.Graph) -> None:
        self.hazards.before_graph(event)
        self.graph.apply(event)
        if event.action == "capture_begin":
            self._being_captured = []
        elif event.action == "capture_end":
            breaks, self._being_captured = self._being_captured or [], None
            self._captures[event.graph] = Capture(breaks, sum(done.launched for done in breaks))
        elif event.graph in self._captures:
            self.steps[-1].append(Replay(self._captures[event.graph], event.time))

    def _step(self, event: ev.Step) -> None:
        if event.label == self._step_label:
            self.steps.append([])
            self.graph.start_new_chain()


def simulate(trace: ev.Trace) -> Simulation:
    simulation = Simulation(trace)
    hazards, apply = simulation.hazards, simulation.apply
    for hazards.position, event in enumerate(trace.events):
        apply(event)
    return simulation


def _step_label(events: list[ev.Event]) -> str | None:
    """Steps are what the program marks as such, or else the calls of the module or graph that it runs most often."""
    labels = Counter(event.label for event in events if type(event) is ev.Step)
    return ev.EXPLICIT_STEP if ev.EXPLICIT_STEP in labels else max(labels, key=labels.__getitem__, default=None)
