"""The rows of a report's tables, from what one rank ran."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hpu_tp.analysis import events as ev
from hpu_tp.analysis import report, wire
from hpu_tp.analysis.lazy_graph import Break
from hpu_tp.analysis.memory import Access
from hpu_tp.analysis.simulation import RecordedRun
from hpu_tp.analysis.steps import Grouping, StepRecord

_LAYER = re.compile(r"(?:^|.*?\.)\d+(?=\.|$)")
_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_LAUNCHES_SHOWN = 24


class AnalyzedRank(NamedTuple):
    trace: ev.Trace
    locations: list[ev.Location]
    recorded: RecordedRun
    grouping: Grouping

    @property
    def typical(self) -> StepRecord:
        return self.recorded.steps[self.grouping.typical]

    @property
    def serving(self) -> list[StepRecord]:
        return self.recorded.steps[self.grouping.first_serving :]

    def places(self, accesses: Iterable[Access]) -> tuple[report.Place, ...]:
        located = [(what, self.locations[at]) for what, at in accesses]
        return tuple(report.Place(what, where.file, where.line, where.module) for what, where in located)


def counts(rank: AnalyzedRank, step: StepRecord) -> report.CountsPerStep:
    has_guard_hook = step.guard_checks or len(step.regions) == step.replayed_regions or step.compilations
    return report.CountsPerStep(
        launches=step.launches,
        collectives=step.collectives,
        replays=step.replays,
        blocking_uploads=len(step.blocking_uploads) if rank.recorded.sees_uploads else None,
        regions=len(step.regions),
        replayed_regions=step.replayed_regions,
        guard_checks=step.guard_checks if has_guard_hook else None,
        graph_breaks=sum(region.ends_in_break for region in step.regions),
    )


def kinds(rank: AnalyzedRank) -> list[report.StepKind]:
    steps, (first_serving, groups, typical, _) = rank.recorded.steps, rank.grouping
    predicts_recipes = rank.trace.version > 1 and rank.trace.stack.group in ("lazy", "direct")

    def kind(name: str, members: list[StepRecord], count: int, shown: StepRecord | None) -> report.StepKind:
        return report.StepKind(
            name=name,
            steps=count,
            is_headline=shown is steps[typical],
            per_step=counts(rank, shown) if shown else None,
            captures=sum(len(step.captures) for step in members),
            new_recipes=sum(len(step.new_recipes) for step in members) if predicts_recipes else None,
            recompilations=sum(event.cause == "recompilation" for step in members for event in step.compilations),
        )

    if len(steps) == 1:
        return [kind("the whole run", steps, 1, steps[0])]
    if len(groups) > 1 and groups[-1].steps == [len(steps) - 1] and not steps[-1].kind:
        groups = [*groups[:-1], groups[-1]._replace(name="last step and ending")]
    warm_up = steps[:first_serving]
    shown = steps[typical] if groups and typical < first_serving else None
    return [
        kind(ev.WARM_UP, warm_up, sum(step.kind != ev.WARM_UP for step in warm_up), shown),
        *(kind(name, [steps[index] for index in found], len(found), steps[found[-1]]) for name, found in groups),
    ]


def after_warm_up(rank: AnalyzedRank) -> list[report.LineCount]:
    def costs() -> Iterator[tuple[str, ev.At, str]]:
        for step in rank.serving:
            yield from (("capture", later.at, later.what if earlier else "") for later, earlier in step.captures)
            yield from (("new recipe", later.at, later.what if earlier else "") for later, earlier in step.new_recipes)
            yield from (("blocking upload", at, "") for at in step.blocking_uploads)
            for event in step.compilations:
                if event.cause != "graph break":
                    yield "compilation" if event.cause == "first" else event.cause, event.at, event.detail

    return sorted(_by_line(rank, costs()), key=lambda row: (row.what == "blocking upload", row.what, -row.count))


def gaps(ranks: list[AnalyzedRank]) -> list[report.LineCount]:
    rows: dict[object, report.LineCount] = {}
    for rank in ranks:
        found = ((what, at, "") for step in rank.recorded.steps for what, at in step.gaps)
        rows |= {(row.what, row.file, row.line): row for row in _by_line(rank, found)}
    return list(rows.values())


def compiled(rank: AnalyzedRank) -> report.Compiled | None:
    if not rank.recorded.is_compiled:
        return None
    names = {False: "region", True: "region, then a graph break"}
    regions = ((names[one.ends_in_break], one.at, "") for one in rank.typical.regions)
    events = (event for step in rank.recorded.steps for event in step.compilations if event.cause == "graph break")
    layers = defaultdict(list)
    for verdict in rank.recorded.replay_verdicts.values():
        layers[verdict.replayed, verdict.reason].append(verdict.layer)
    return report.Compiled(
        regions=_by_line(rank, regions),
        graph_breaks=_by_line(rank, ((event.cause, event.at, event.detail) for event in events)),
        replay=[report.ReplayRow(names, *verdict) for verdict, names in layers.items()],
    )


def _folded(rank: AnalyzedRank) -> list[tuple[str, int, str]]:
    return [(where.file, where.line, _LAYER_NUMBER.sub("*", where.module)) for where in rank.locations]


def _by_line(rank: AnalyzedRank, happenings: Iterable[tuple[str, ev.At, str]]) -> list[report.LineCount]:
    folded = _folded(rank)
    rows: dict[object, report.LineCount] = {}
    for what, at, detail in happenings:
        row = rows.get((what, folded[at])) or rows.setdefault((what, folded[at]), report.LineCount(what, *folded[at]))
        row.count, row.detail = row.count + 1, detail or row.detail
    return list(rows.values())


def break_rows(rank: AnalyzedRank) -> list[report.BreakRow]:
    folded = _folded(rank)
    rows: dict[tuple[str, tuple[str, int, str]], report.BreakRow] = {}

    def row_of(done: Break) -> report.BreakRow:
        key = (done.cause, folded[done.at])
        return rows.get(key) or rows.setdefault(key, report.BreakRow(done.cause, *folded[done.at]))

    for done in rank.typical.breaks():
        row = row_of(done)
        row.per_step += 1
        row.launches_per_step += done.launched
    for step in rank.recorded.steps:
        for entry in step.entries:
            if isinstance(entry, Break):
                row = row_of(entry)
                row.calls += 1
                row.launches += entry.launched
    return list(rows.values())


def collective_rows(rank: AnalyzedRank) -> list[report.CollectiveRow]:
    folded, stack = _folded(rank), rank.trace.stack
    rows: dict[object, report.CollectiveRow] = {}
    for event in rank.trace.events:
        if type(event) is ev.Collective and event.dtype:
            wire_dtype = "float32" if wire.is_cast(event, stack) else event.dtype
            row = report.CollectiveRow(event.kind, *folded[event.at], event.dtype, wire_dtype)
            row = rows.setdefault((event.kind, folded[event.at], event.dtype), row)
            row.calls += 1
            row.wire_bytes = max(row.wire_bytes, wire.wire_bytes(event, stack))
    return list(rows.values())


def layer(rank: AnalyzedRank, advised_step: StepRecord) -> report.LayerLaunches:
    layer_of = [match.group() if (match := _LAYER.match(where.module)) else "" for where in rank.locations]

    def by_layer(breaks: Iterable[Break]) -> dict[str, list[report.Launch]]:
        launches = defaultdict(list)
        for done in breaks:
            if done.launched:
                where, kinds = rank.locations[done.at], tuple(queued.event.kind for queued in done.collectives)
                for key in {"", layer_of[done.at]}:
                    launches[key].append(report.Launch(done.cause, where.file, where.line, done.ops, kinds))
        return launches

    launches_before, launches_after = by_layer(rank.typical.breaks()), by_layer(advised_step.breaks())
    layers = [name for name in launches_before if name]
    middle = layers[len(layers) // 2] if layers else ""
    now, advised = launches_before[middle], launches_after[middle]
    return report.LayerLaunches(middle, len(now), len(advised), now[:_LAUNCHES_SHOWN], advised[:_LAUNCHES_SHOWN])
