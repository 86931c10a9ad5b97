"""Turns the traces of a run into its report."""

import contextlib
import gc
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import msgspec

from hpu_tp.analysis import events as ev
from hpu_tp.analysis import report, wire
from hpu_tp.analysis.advice import Advice, advise
from hpu_tp.analysis.disagreements import disagreements
from hpu_tp.analysis.hazards import HAZARDS, Hazard
from hpu_tp.analysis.lazy_graph import Break
from hpu_tp.analysis.memory import Access
from hpu_tp.analysis.opportunities import OPPORTUNITIES, unshared_launches
from hpu_tp.analysis.rules import CHANGES, RULES
from hpu_tp.analysis.simulation import Simulation, simulate
from hpu_tp.errors import InputError

_LAYER = re.compile(r"(?:^|.*?\.)\d+(?=\.|$)")
_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_LAUNCHES_SHOWN = 24
_OWN_MARK_CHANGES = {
    "drop": "hpu_tp makes this break: under HPU_TP_MODE=auto it removes those that it can.",
    "isolate": "hpu_tp makes this break: under HPU_TP_MODE=auto it removes those that it can.",
    "keep": "hpu_tp makes this break: leave it.",
}


class LaunchCost(NamedTuple):
    low_us: float
    high_us: float
    basis: str


PUBLISHED_COST = LaunchCost(10, 155, "10 to 155 us per launch (HabanaAI/vllm-fork pull requests 1738 and 1113)")


class Rank(NamedTuple):
    trace: ev.Trace
    locations: list[ev.Location]
    recorded: Simulation

    def places(self, accesses: Iterable[Access]) -> tuple[report.Place, ...]:
        located = [(what, self.locations[at]) for what, at in accesses]
        return tuple(report.Place(what, where.file, where.line, where.module) for what, where in located)


class Explanation(NamedTuple):
    report: report.Report
    ranks: list[Rank]


def explain(
    traces: list[ev.Trace], isolate_bytes: int, cost: LaunchCost = PUBLISHED_COST, distrusted: Collection[str] = ()
) -> Explanation:
    """No traces at all come from a program that never used the device. `distrusted` rules keep their breaks."""
    if not traces:
        idle = explain([ev.Trace(stack=ev.Stack(group="none"), events=[ev.End()])], isolate_bytes, cost)
        return Explanation(msgspec.structs.replace(idle.report, ranks=0), [])
    with _no_garbage_collection():
        ranks = [_replayed(trace) for trace in traces]
        advice = advise(traces, [rank.recorded for rank in ranks], isolate_bytes, distrusted)
        return Explanation(_report(ranks, advice, cost), ranks)


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """The collector would walk the whole growing heap again and again, and find nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _replayed(trace: ev.Trace) -> Rank:
    try:
        return Rank(trace, trace.locations(), simulate(trace))
    except (KeyError, IndexError) as error:
        raise InputError(
            f"the trace of rank {trace.rank} is damaged, as its events don't fit: record it again"
        ) from error


def _report(ranks: list[Rank], advice: Advice, cost: LaunchCost) -> report.Report:
    typical = [rank.recorded.typical_step() for rank in ranks]
    counts = [rank.recorded.launches_by_step() for rank in ranks]
    index = max(range(len(ranks)), key=lambda index: counts[index][typical[index]])
    busiest, step = ranks[index], typical[index]
    before, after = list(busiest.recorded.breaks_of(step)), list(advice.rehearsals[index].breaks_of(step))
    now, advised = counts[index][step], sum(done.launched for done in after)
    chain = len({queued.depth for done in before for queued in done.collectives})
    saved_ms = (now - advised) / 1000
    return report.Report(
        stack=busiest.trace.stack,
        ranks=len(ranks),
        world_size=busiest.trace.world_size,
        steps=len(busiest.recorded.steps) - 1,
        unfinished_ranks=[rank.trace.rank for rank in ranks if ev.End() not in rank.trace.events[-1:]],
        launches=report.Launches(now, advised, min(advised, now, chain + 1), sum(counts[index])),
        time_saved=report.TimeSaved(saved_ms * cost.low_us, saved_ms * cost.high_us, cost.basis),
        sites=_sites(ranks, advice),
        breaks=_break_rows(busiest, before),
        findings=_findings(ranks, [rank.recorded.hazards.found.values() for rank in ranks], HAZARDS)
        + list(_disagreements(ranks)),
        opportunities=_findings(ranks, list(map(_opportunities, ranks, typical)), OPPORTUNITIES),
        collectives=_collective_rows(busiest),
        layer=_layer(busiest, before, after),
    )


def _sites(ranks: list[Rank], advice: Advice) -> list[report.Site]:
    sites = []
    own_marks = {(where.file, where.line) for rank in ranks for where in rank.locations if where.in_hpu_tp}
    for (file, line), (judgement, index) in sorted(advice.rulings.items()):
        rule, (verdict, grade, reason) = judgement.rule, RULES[judgement.rule]
        if judgement.distrusted:
            reason = f"The rule {rule} would remove this break, but the probe does not bear it out."
            rule, verdict, grade = "contradicted-by-probe", "keep", "inferred"
        conflict = ranks[index].places(judgement.conflict)
        change = _OWN_MARK_CHANGES[verdict] if (file, line) in own_marks else CHANGES[verdict]
        sites.append(report.Site(file, line, verdict, rule, reason, grade, change, conflict))
    return sites


def _folded(rank: Rank) -> list[tuple[str, int, str]]:
    return [(where.file, where.line, _LAYER_NUMBER.sub("*", where.module)) for where in rank.locations]


def _break_rows(rank: Rank, typical_step: list[Break]) -> list[report.BreakRow]:
    folded = _folded(rank)
    rows: dict[tuple[str, tuple[str, int, str]], report.BreakRow] = {}

    def row_of(done: Break) -> report.BreakRow:
        key = (done.cause, folded[done.at])
        return rows.get(key) or rows.setdefault(key, report.BreakRow(done.cause, *folded[done.at]))

    for done in typical_step:
        row = row_of(done)
        row.per_step += 1
        row.launches_per_step += done.launched
    for step in rank.recorded.steps:
        for entry in step:
            if isinstance(entry, Break):
                row = row_of(entry)
                row.calls += 1
                row.launches += entry.launched
    return list(rows.values())


def _collective_rows(rank: Rank) -> list[report.CollectiveRow]:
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


def _opportunities(rank: Rank, step: int) -> list[Hazard]:
    return [*rank.recorded.costly_operands.values(), *unshared_launches(rank.recorded.breaks_of(step))]


def _findings(ranks: list[Rank], hazards: list[Iterable[Hazard]], reasons: dict[str, str]) -> list[report.Finding]:
    findings: dict[tuple[str, int, str], report.Finding] = {}
    for rank, found in zip(ranks, hazards, strict=True):
        for rule, at, conflict, _ in found:
            key = (rank.locations[at].file, rank.locations[at].line, rule)
            if key not in findings:
                findings[key] = report.Finding(*key, reasons[rule], rank.places(conflict), [])
            if rank.trace.rank not in findings[key].ranks:
                findings[key].ranks.append(rank.trace.rank)
    return [findings[key] for key in sorted(findings)]


def _disagreements(ranks: list[Rank]) -> Iterator[report.Finding]:
    by_number = {rank.trace.rank: rank for rank in ranks}
    for out_of_step, sides in disagreements([rank.trace for rank in ranks]):
        places: list[report.Place] = []
        for number, call in sorted(sides.items(), key=lambda side: side[0] not in out_of_step):
            if call is None:
                places.append(report.Place(f"rank {number}: nothing", "", 0, ""))
            else:
                what = f"rank {number}: {call.kind} {call.dtype}{list(call.shape)}"
                places += by_number[number].places([Access(what, call.at)])
        where = next(place for place in places if place.file or place is places[-1])
        yield report.Finding(
            where.file, where.line, "ranks-disagree", HAZARDS["ranks-disagree"], tuple(places), out_of_step
        )


def _layer(rank: Rank, before: list[Break], after: list[Break]) -> report.Layer:
    layer_of = [match.group() if (match := _LAYER.match(where.module)) else "" for where in rank.locations]

    def by_layer(breaks: list[Break]) -> dict[str, list[report.Launch]]:
        launches = defaultdict(list)
        for done in breaks:
            if done.launched:
                where, kinds = rank.locations[done.at], tuple(queued.event.kind for queued in done.collectives)
                for key in {"", layer_of[done.at]}:
                    launches[key].append(report.Launch(done.cause, where.file, where.line, done.ops, kinds))
        return launches

    launches_before, launches_after = by_layer(before), by_layer(after)
    layers = [layer for layer in launches_before if layer]
    layer = layers[len(layers) // 2] if layers else ""
    now, advised = launches_before[layer], launches_after[layer]
    return report.Layer(layer, len(now), len(advised), now[:_LAUNCHES_SHOWN], advised[:_LAUNCHES_SHOWN])
