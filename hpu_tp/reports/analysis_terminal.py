"""The analysis, for a terminal of 100 columns."""

from collections.abc import Iterable, Iterator

from rich import box
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from hpu_tp.analysis.report import BreakRow, Finding, Place, Report
from hpu_tp.reports import analysis_words as words

WIDTH = 100
_COLOURS = {"drop": "green", "isolate": "yellow", "keep": "blue"}


def show(report: Report, console: Console) -> None:
    console.width = min(WIDTH, console.width) if console.is_terminal else WIDTH
    for part in _parts(report):
        console.print(part)


def _parts(report: Report) -> Iterator[RenderableType]:
    yield _text(words.setting(report), "bold")
    if words.is_lazy(report):
        yield from _breaks(report)
    if report.sites:
        yield _heading("Verdicts")
    for site in report.sites:
        title = _text(f"{words.where(site)}  ") + _text(site.verdict, f"bold {_COLOURS[site.verdict]}")
        yield title + _text(f"  {site.rule} ({words.GRADES[site.grade]})")
        yield _indented(f"{site.reason} {site.change}", site.conflict)
    yield from _findings("Opportunities", report.opportunities, "yellow")
    yield from _findings("Hazards", report.findings, "bold red")
    if report.diagnosis:
        yield _heading("The program did not finish")
        yield _text(report.diagnosis)
    yield ""
    if words.is_lazy(report):
        launches = report.launches
        counts = f"{launches.now:,} now, {launches.advised:,} with the advice, floor {launches.floor:,}"
        yield _text(f"Launches {words.period(report)}: {counts}", "bold")
    yield from map(_text, words.notes(report))
    if report.ranks and not report.findings:
        yield _text("No hazard found in the trace.")


def _breaks(report: Report) -> Iterator[RenderableType]:
    if typical := [(row, row.per_step, row.launches_per_step) for row in report.breaks if row.per_step]:
        yield _heading(f"Breaks {words.period(report)}")
        yield _table(report, typical)
    if others := [(row, row.calls, row.launches) for row in report.breaks if not row.per_step]:
        yield _heading("Breaks outside the typical step, in the whole run")
        yield _table(report, others)


def _table(report: Report, rows: list[tuple[BreakRow, int, int]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in ("Line", "Module", "Cause"):
        table.add_column(heading, overflow="fold")
    table.add_column("Breaks", justify="right", no_wrap=True)
    table.add_column("Launches", justify="right", no_wrap=True)
    table.add_column("Verdict", no_wrap=True)
    names, verdicts = words.ShortNames(report), words.verdict_of(report)
    for row, breaks, launches in rows:
        verdict = verdicts.get((row.cause, row.file, row.line), "")
        cells = map(_text, (names.of(row.file, row.line), row.module, row.cause, f"{breaks:,}", f"{launches:,}"))
        table.add_row(*cells, _text(verdict, _COLOURS.get(verdict, "")), style="" if launches else "dim")
    return table


def _findings(heading: str, findings: list[Finding], style: str) -> Iterator[RenderableType]:
    if findings:
        yield _heading(heading)
    for finding in findings:
        title = _text(f"{words.where(finding)}  ") + _text(finding.rule, style)
        yield title + _text(f"  on {words.rank_list(finding.ranks)}")
        yield _indented(finding.reason, finding.conflict)


def _indented(reason: str, accesses: Iterable[Place]) -> Padding:
    lines = [reason]
    for place in accesses:
        at = f" at {words.where(place)}" if place.file else ""
        lines.append(f"- {place.what}{at}" + (f" in {place.module}" if place.module else ""))
    return Padding(_text("\n".join(lines)), (0, 0, 0, 4), expand=False)


def _heading(text: str) -> Text:
    return Text(f"\n{text}", style="bold")


def _text(text: str, style: str = "") -> Text:
    return Text.assemble((words.printable(text), style))
