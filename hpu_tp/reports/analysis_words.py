"""The sentences and names that the analysis reports share."""

import itertools
from pathlib import Path, PurePath
from typing import NamedTuple

from hpu_tp.analysis.report import (
    BreakRow,
    CountsPerStep,
    Finding,
    Launch,
    Launches,
    LineCount,
    Place,
    Report,
    SiteRow,
    StepKind,
)
from hpu_tp.errors import name_ranks

Located = Place | SiteRow | Finding | BreakRow | Launch | LineCount

_GROUPS = {
    "lazy": "lazy mode with lazy collectives",
    "direct": "lazy mode without lazy collectives",
    "eager": "eager mode",
}
_MOST_KINDS = 8
_LAZY_COLUMNS = {
    "Launches": "launches",
    "Collectives": "collectives",
    "Replays": "replays",
    "Blocking uploads": "blocking_uploads",
}
_COMPILED_COLUMNS = {
    "Regions": "regions",
    "Replayed": "replayed_regions",
    "Guard checks": "guard_checks",
    "Graph breaks": "graph_breaks",
    "Collectives": "collectives",
    "Blocking uploads": "blocking_uploads",
}
GRADES = {"read": "read in the bridge's source", "inferred": "inferred", "verified": "verified on a device"}


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("ch") else "s")


def printable(text: str) -> str:
    """File and module names are the user's, and must not steer a terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else "?" for letter in text)


def where(place: Located) -> str:
    """The path from the working folder if the file is under it, or else the whole path."""
    file = place.file.removeprefix(f"{Path.cwd()}/")
    return f"{file}:{place.line}" if file else ""


class ShortNames:
    """Names each file by the shortest end of its path that no other file shares."""

    def __init__(self, report: Report) -> None:
        compiled = (*report.compiled.regions, *report.compiled.graph_breaks) if report.compiled else ()
        of_other_ranks = (row for group in report.rank_groups for row in group.breaks)
        rows = (*report.breaks, *report.collectives, *report.after_warm_up, *report.gaps, *compiled, *of_other_ranks)
        paths = {row.file: PurePath(row.file).parts for row in rows}  # type: ignore[attr-defined]
        self._names = {}
        for file, parts in paths.items():
            others = [other for other in paths.values() if other != parts]
            length = 1
            while any(other[-length:] == parts[-length:] for other in others):
                length += 1
            self._names[file] = "/".join(parts[-length:])

    def of(self, file: str, line: int) -> str:
        return f"{self._names.get(file) or PurePath(file).name}:{line}" if file else "unknown"


def is_lazy(report: Report) -> bool:
    return report.stack.group in ("lazy", "direct")


def period(report: Report) -> str:
    kind = headline_kind(report)
    if not report.steps or kind is None:
        return "in the run"
    return f"per {kind.name} step" if kind.name.startswith(("decode", "prefill")) else "per step"


def headline_kind(report: Report) -> StepKind | None:
    return next((kind for kind in report.kinds if kind.is_headline), None)


def launch_counts(launches: Launches) -> str:
    return f"{launches.now:,} now, {launches.advised:,} with the advice, floor {launches.floor:,}"


def compiled_counts(counts: CountsPerStep) -> str:
    regions = counted(counts.regions, "region") + f" ({counts.replayed_regions:,} replayed)" * bool(
        counts.replayed_regions
    )
    guards = [] if counts.guard_checks is None else [counted(counts.guard_checks, "guard check")]
    return ", ".join(
        [regions, *guards, counted(counts.graph_breaks, "graph break"), counted(counts.collectives, "collective")]
    )


class KindsTable(NamedTuple):
    """After the name and the steps come `per_step` columns for one step, and then those for all of them together."""

    headings: list[str]
    per_step: int
    rows: list[tuple[list[str], bool]]


def kinds_table(report: Report, kinds: list[StepKind]) -> KindsTable:
    each = _COMPILED_COLUMNS if report.compiled else _LAZY_COLUMNS
    in_all = (
        {"Recompilations": "recompilations"}
        if report.compiled
        else {"Captures": "captures", "New recipes": "new_recipes"}
    )
    ranked = sorted(range(len(kinds)), key=lambda index: (index > 0, not kinds[index].is_headline, -kinds[index].steps))
    rows = []
    for kind in (kinds[index] for index in sorted(ranked[:_MOST_KINDS])):
        values = [getattr(kind.per_step, name, None) for name in each.values()]
        values += [getattr(kind, name) for name in in_all.values()]
        cells = ["" if value is None else f"{value:,}" for value in (kind.steps or None, *values)]
        rows.append(([kind.name, *cells], kind.is_headline))
    if rest := [kinds[index] for index in ranked[_MOST_KINDS:]]:
        totals = [f"{sum(getattr(kind, name) or 0 for kind in rest):,}" for name in ("steps", *in_all.values())]
        rows.append(([f"{len(rest):,} rarer kinds", totals[0], *[""] * len(each), *totals[1:]], False))
    return KindsTable(["Kind of step", "Steps", *each, *in_all], len(each), rows)


def layer_list(layers: list[str]) -> str:
    """Runs of numbers are folded, as in "layers.0 to 61"."""
    parts = sorted(
        (stem, int(last) if last.isdecimal() and len(last) < 9 else -1, name)
        for name in layers
        for stem, _, last in [name.rpartition(".")]
    )
    runs = itertools.groupby(enumerate(parts), lambda item: (item[1][0], item[1][1] - item[0]))
    folded = [[part for _, part in run] for _, run in runs]
    return ", ".join(run[0][2] + f" to {run[-1][1]}" * (len(run) > 1) for run in folded)


def setting(report: Report) -> str:
    stack = report.stack
    if stack.group == "none":
        return "The program did no work on the hpu device, so there are no breaks to explain."
    ranks = counted(report.world_size, "rank")
    facts = [ranks if report.ranks == report.world_size else f"{report.ranks} of {ranks} traced"]
    facts += [counted(report.steps, "step")] if report.steps else []
    facts += [
        "compile mode" if report.compiled else _GROUPS[stack.group],
        *["signal-from-graph"] * stack.signal_from_graph,
    ]
    return ", ".join(facts) + (f", bridge {stack.bridge_version}" if stack.bridge_version else "")


def time_saved(report: Report) -> str:
    saved = report.time_saved
    return f"{saved.low_ms:,.2f} to {saved.high_ms:,.2f} ms"


def notes(report: Report) -> list[str]:
    found = []
    if is_lazy(report):
        found.append("Launches are predicted from the trace, not counted on a device. So are new recipes.")
    if report.compiled:
        found.append("Regions, guard checks and compilations were counted in torch.")
    elif report.stack.group == "eager":
        found.append("Eager mode has no lazy graph to break. To analyze lazy mode, set PT_HPU_LAZY_MODE=1.")
    if report.time_saved.high_ms > 0:
        found.append(f"Time saved {period(report)} is an estimate: {time_saved(report)}, at {report.time_saved.basis}.")
    if not report.warms_up:
        found.append("The program never stops capturing or compiling, so only its first step is taken as warm-up.")
    if report.gaps:
        found.append("The trace has gaps, so launches may be missing. No advice is given across a gap.")
    if headline_kind(report) is None:
        found.append("No step ran after warm-up, so counts cover start-up and warm-up.")
    elif is_lazy(report) and not report.steps:
        found.append("No module or graph ran, so counts cover the whole run. Mark steps with hpu_tp.step().")
    if report.findings and report.sites:
        found.append("Fix the hazards first: the verdicts assume a program that is right with all its breaks.")
    if report.unfinished_ranks:
        found.append(f"The trace of {name_ranks(report.unfinished_ranks)} stops before the program's end.")
    return found


def verdict_of(report: Report) -> dict[tuple[str, str, int], str]:
    """By the cause, file and line of a break. The bridge's own breaks have none."""
    return {("mark_step", site.file, site.line): site.verdict for site in report.sites}
