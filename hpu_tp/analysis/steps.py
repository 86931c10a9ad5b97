"""Cuts a run into steps, groups them by what they run, and finds those that serve."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from hpu_tp.analysis import events as ev
from hpu_tp.analysis.lazy_graph import Break
from hpu_tp.analysis.memory import Access
from hpu_tp.analysis.recipes import Miss

_WARM_UP_REPEATS = 3  # A warm-up may run each of its cases this often.


class Capture(NamedTuple):
    """What every replay of a graph repeats."""

    breaks: list[Break]
    launches: int
    collectives: int
    outline: int
    tokens: int
    gaps: list[Access]

    @classmethod
    def of(cls, breaks: list[Break], step: "StepRecord") -> "Capture":
        launched = [done for done in breaks if done.launched]
        outline = hash(tuple((done.cause, done.at) for done in launched))
        collectives = sum(len(done.collectives) for done in breaks)
        return cls(breaks, len(launched), collectives, outline, step.tokens, step.gaps[-1:])


class GraphReplay(NamedTuple):
    capture: Capture
    time: ev.Microseconds


@dataclass(slots=True)
class StepRecord:
    """`tokens` is the length of the sequences that it embeds, where that shows."""

    kind: str
    label: str = ""
    tokens: int = 0
    launches: int = 0
    collectives: int = 0
    replays: int = 0
    guard_checks: int = 0
    replayed_regions: int = 0
    entries: list[Break | GraphReplay] = field(default_factory=list)
    captures: list[Miss] = field(default_factory=list)
    new_recipes: list[Miss] = field(default_factory=list)
    blocking_uploads: list[ev.At] = field(default_factory=list)
    regions: list[ev.Region] = field(default_factory=list)
    compilations: list[ev.Compilation] = field(default_factory=list)
    gaps: list[Access] = field(default_factory=list)

    def add_replay(self, replay: GraphReplay) -> None:
        self.entries.append(replay)
        self.replays += 1
        self.launches += replay.capture.launches
        self.collectives += replay.capture.collectives
        self.tokens = self.tokens or replay.capture.tokens
        self.gaps += replay.capture.gaps

    def breaks(self) -> Iterator[Break]:
        return itertools.chain.from_iterable(self.stretches())

    def stretches(self) -> Iterator[list[Break]]:
        """Its breaks, cut where a replay begins or ends: no launch can be shared across that."""
        own: list[Break] = []
        for entry in self.entries:
            if isinstance(entry, GraphReplay):
                yield from (own, entry.capture.breaks)
                own = []
            else:
                own.append(entry)
        yield own

    def is_cold(self) -> bool:
        return bool(self.captures or self.new_recipes or self.compilations)

    def work(self) -> int:
        """What the host hands over, in either mode."""
        return self.launches + len(self.regions)

    def outline(self) -> Hashable:
        launches = (
            entry.capture.outline if isinstance(entry, GraphReplay) else (entry.cause, entry.at)
            for entry in self.entries
            if isinstance(entry, GraphReplay) or entry.launched
        )
        compiled = len(self.regions), self.replayed_regions, self.guard_checks
        return hash(tuple(launches)), self.collectives, len(self.blocking_uploads), compiled


class StepGroup(NamedTuple):
    """Steps that ran the same, by index."""

    name: str
    steps: list[int]


class Grouping(NamedTuple):
    """Steps before `first_serving` are start-up and warm-up. `typical` is the step of the headline."""

    first_serving: int
    groups: list[StepGroup]
    typical: int
    settles: bool = True


def step_labels(events: list[ev.Event]) -> set[str]:
    """Steps are what the runner or the program marks as such.

    Otherwise they are calls of the module or graph that runs most often, and of any that repeat before or after it.
    """
    positions = defaultdict(list)
    for position, event in enumerate(events):
        if type(event) is ev.Step:
            positions[event.label].append(position)
    for label in (ev.RUNNER_STEP, ev.EXPLICIT_STEP):
        if label in positions:
            return {label}
    labels: set[str] = set()
    edges: list[int] = []  # Where each chosen label begins and ends, in order.
    for label, found in sorted(positions.items(), key=lambda item: -len(item[1])):
        place = bisect.bisect(edges, found[0])
        if not labels or (len(found) > 1 and place % 2 == 0 and place == bisect.bisect(edges, found[-1])):
            labels.add(label)
            edges[place:place] = found[0], found[-1]
    return labels


def group_steps(steps: list[StepRecord]) -> Grouping:
    if len(steps) == 1:
        return Grouping(1, [], 0)
    by_runner = steps[1].label == ev.RUNNER_STEP
    first, settles = (_after_announced_warm_up(steps), True) if by_runner else _after_warm_up(steps)
    groups = _groups(steps, first)
    if not by_runner:
        first = max([first, *(group.steps[-1] + 1 for group in _superseded(groups, steps))])
        groups = _groups(steps, first)
    return Grouping(first, groups, _typical(groups, steps), settles)


def _after_announced_warm_up(steps: list[StepRecord]) -> int:
    return next((index for index, step in enumerate(steps) if step.kind != ev.WARM_UP), len(steps))


def _after_warm_up(steps: list[StepRecord]) -> tuple[int, bool]:
    """Warm-up is the opening run of steps that capture or compile. If that never ends, only its first step counts."""
    last = len(steps) - 1  # It also holds whatever the program does at its end.
    first = next((index for index in range(1, last) if steps[index].work()), 1)  # Earlier ones ran on the host.
    last_cold = first - 1
    for index in range(first, last):
        if steps[index].is_cold() and index - last_cold <= _WARM_UP_REPEATS:
            last_cold = index
    if last_cold - first >= _WARM_UP_REPEATS and last_cold == last - 1 and steps[last].is_cold():
        return first + 1, False
    return last_cold + 1, True


def _groups(steps: list[StepRecord], first: int) -> list[StepGroup]:
    lengths = {min(step.tokens, 2) for step in steps}
    found: dict[tuple[str, Hashable], list[int]] = defaultdict(list)
    for index in range(first, len(steps)):
        step = steps[index]
        name = step.kind or step.label.rpartition(" ")[0] or "step"
        if not step.kind and step.tokens and {1, 2} <= lengths:
            name = ev.DECODE if step.tokens == 1 else ev.PREFILL
        if name != ev.IDLE or step.work():
            found[name, step.outline()].append(index)
    return [StepGroup(name, indices) for (name, _), indices in found.items()]


def _superseded(groups: list[StepGroup], steps: list[StepRecord]) -> Iterator[StepGroup]:
    """A light loop that is over before steps of twice its work begin was a warm-up, though it may compile nothing."""
    heaviest_from = [0] * (len(steps) + 1)
    for index in range(len(steps) - 2, 0, -1):
        heaviest_from[index] = max(heaviest_from[index + 1], steps[index].work())
    heaviest = 0
    ends = {group.steps[-1]: group for group in groups}
    for index in range(groups[0].steps[0] if groups else 0, len(steps) - 1):
        heaviest = max(heaviest, steps[index].work())
        if index in ends and len(ends[index].steps) > 1 and heaviest_from[index + 1] > 2 * heaviest:
            yield ends[index]


def _typical(groups: list[StepGroup], steps: list[StepRecord]) -> int:
    """The last of the group where most work is done: of decode steps, if there are any."""
    last = len(steps) - 1
    serving = [group for group in groups if group.name == ev.DECODE] or [g for g in groups if g.name != ev.IDLE]
    if not serving:
        return last
    if [group.steps for group in serving] == [[last]] and not steps[last].kind:
        recent = sorted(range(max(1, last - 2), last + 1), key=lambda index: steps[index].work())
        return recent[(len(recent) - 1) // 2]

    def weight(group: StepGroup) -> tuple[bool, bool, int]:
        step = steps[group.steps[-1]]
        warm = not step.captures or len(group.steps) > 1
        return group.steps != [last], warm, len(group.steps) * max(step.work(), 1)

    return max(serving, key=weight).steps[-1]
