"""Turns the traces of a run into its report."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import NamedTuple

import msgspec

from hpu_tp.analysis import events as ev
from hpu_tp.analysis import report, tables
from hpu_tp.analysis.advice import Advice, advise
from hpu_tp.analysis.disagreements import disagreements
from hpu_tp.analysis.hazards import HAZARDS, Hazard
from hpu_tp.analysis.memory import Access
from hpu_tp.analysis.opportunities import OPPORTUNITIES, unshared_launches
from hpu_tp.analysis.rules import RULES
from hpu_tp.analysis.simulation import RecordedRun, Simulation
from hpu_tp.analysis.steps import group_steps
from hpu_tp.analysis.tables import AnalyzedRank
from hpu_tp.errors import InputError

_CHANGES = {
    "drop": "Delete this mark_step.",
    "isolate": "Replace this mark_step and its collective with hpu_tp.Communicator in auto mode, and use its result.",
    "keep": "Leave this mark_step.",
}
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


class Explanation(NamedTuple):
    report: report.Report
    ranks: list[AnalyzedRank]


def explain(
    traces: list[ev.Trace], isolate_bytes: int, cost: LaunchCost = PUBLISHED_COST, distrusted: Collection[str] = ()
) -> Explanation:
    """No traces at all come from a program that never used the device. `distrusted` rules keep their breaks."""
    if not traces:
        idle = explain([ev.Trace(stack=ev.Stack(group="none"), events=[ev.End()])], isolate_bytes, cost)
        return Explanation(msgspec.structs.replace(idle.report, ranks=0), [])
    ranks = [_replayed(trace) for trace in traces]
    advice = advise(traces, [rank.recorded for rank in ranks], isolate_bytes, distrusted)
    return Explanation(_report(ranks, advice, cost), ranks)


def _replayed(trace: ev.Trace) -> AnalyzedRank:
    try:
        recorded = RecordedRun(trace)
        return AnalyzedRank(trace, trace.locations(), recorded, group_steps(recorded.steps))
    except (KeyError, IndexError) as error:
        raise InputError(
            f"the trace of rank {trace.rank} is damaged, as its events don't fit: record it again"
        ) from error


def _report(ranks: list[AnalyzedRank], advice: Advice, cost: LaunchCost) -> report.Report:
    index = max(range(len(ranks)), key=lambda index: ranks[index].typical.work())
    busiest, rehearsal = ranks[index], advice.rehearsals[index]
    launches = _launches(busiest, rehearsal)
    saved_ms = (launches.now - launches.advised) / 1000
    return report.Report(
        stack=busiest.trace.stack,
        ranks=len(ranks),
        world_size=busiest.trace.world_size,
        steps=sum(step.kind not in (ev.WARM_UP, ev.IDLE) for step in busiest.recorded.steps),
        unfinished_ranks=[rank.trace.rank for rank in ranks if ev.End() not in rank.trace.events[-1:]],
        launches=launches,
        time_saved=report.TimeSaved(saved_ms * cost.low_us, saved_ms * cost.high_us, cost.basis),
        sites=_sites(ranks, advice),
        breaks=tables.break_rows(busiest),
        findings=_findings(ranks, [rank.recorded.hazards.found.values() for rank in ranks], HAZARDS)
        + list(_disagreements(ranks)),
        opportunities=_findings(ranks, map(_opportunities, ranks), OPPORTUNITIES),
        collectives=tables.collective_rows(busiest),
        layer=tables.layer(busiest, rehearsal.steps[busiest.grouping.typical]),
        kinds=tables.kinds(busiest),
        warms_up=busiest.grouping.settles,
        after_warm_up=tables.after_warm_up(busiest),
        rank_groups=_rank_groups(ranks, advice),
        gaps=tables.gaps(ranks),
        typical_step_has_gap=any(rank.typical.gaps for rank in ranks),
        compiled=tables.compiled(busiest),
    )


def _launches(rank: AnalyzedRank, rehearsal: Simulation) -> report.Launches:
    now, advised = rank.typical.launches, rehearsal.steps[rank.grouping.typical].launches
    chain = sum(len({one.depth for done in breaks for one in done.collectives}) for breaks in rank.typical.stretches())
    return report.Launches(now, advised, min(advised, now, chain + 1), sum(rank.recorded.launches_by_step()))


def _rank_groups(ranks: list[AnalyzedRank], advice: Advice) -> list[report.RankGroup]:
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for index, rank in enumerate(ranks):
        launched = [(done.cause, rank.locations[done.at]) for done in rank.typical.breaks() if done.launched]
        lines = tuple((cause, where.file, where.line) for cause, where in launched)
        alike[lines, tables.counts(rank, rank.typical)].append(index)
    return [
        report.RankGroup(
            [ranks[index].trace.rank for index in (first, *others)],
            tables.kinds(ranks[first]),
            _launches(ranks[first], advice.rehearsals[first]),
            tables.break_rows(ranks[first]),
        )
        for first, *others in (alike.values() if len(alike) > 1 else ())
    ]


def _sites(ranks: list[AnalyzedRank], advice: Advice) -> list[report.SiteRow]:
    sites = []
    own_marks = {(where.file, where.line) for rank in ranks for where in rank.locations if where.in_hpu_tp}
    for (file, line), (judgement, index) in sorted(advice.rulings.items()):
        rule, (verdict, grade, reason) = judgement.rule, RULES[judgement.rule]
        if judgement.distrusted:
            reason = f"The rule {rule} would remove this break, but the probe does not bear it out."
            rule, verdict, grade = "contradicted-by-probe", "keep", "inferred"
        conflict = ranks[index].places(judgement.conflict)
        change = _OWN_MARK_CHANGES[verdict] if (file, line) in own_marks else _CHANGES[verdict]
        sites.append(report.SiteRow(file, line, verdict, rule, reason, grade, change, conflict))
    return sites


def _opportunities(rank: AnalyzedRank) -> Iterator[Hazard]:
    yield from rank.recorded.costly_operands.values()
    if not rank.typical.gaps:
        for breaks in rank.typical.stretches():
            yield from unshared_launches(breaks)
    for step in rank.serving if rank.typical.kind else rank.serving[:-1]:  # A script's last step holds its ending too.
        for rule, misses in (("new-graph", step.captures), ("new-recipe", step.new_recipes)):
            yield from (Hazard(rule, later.at, (earlier, later)) for later, earlier in misses if earlier)
        for event in step.compilations:
            if event.cause == "recompilation":
                yield Hazard("recompilation", event.at, (Access(f"the guard {event.detail}", event.at),))


def _findings(
    ranks: list[AnalyzedRank], hazards: Iterable[Iterable[Hazard]], reasons: dict[str, str]
) -> list[report.Finding]:
    findings: dict[tuple[str, int, str], report.Finding] = {}
    for rank, found in zip(ranks, hazards, strict=True):
        for rule, at, conflict, _ in found:
            key = (rank.locations[at].file, rank.locations[at].line, rule)
            if key not in findings:
                findings[key] = report.Finding(*key, reasons[rule], rank.places(conflict), [])
            if rank.trace.rank not in findings[key].ranks:
                findings[key].ranks.append(rank.trace.rank)
    return [findings[key] for key in sorted(findings)]


def _disagreements(ranks: list[AnalyzedRank]) -> Iterator[report.Finding]:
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
