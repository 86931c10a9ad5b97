"""The analysis as text. Prose is wrapped at 100 columns; in a pipe, nothing else is."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from hpu_tp.analysis.report import BreakRow, Compiled, Finding, LineCount, Place, Report, StepKind
from hpu_tp.errors import name_ranks
from hpu_tp.reports import analysis_words as words

WIDTH = 100
_PIPED_WIDTH = 100_000
_COLOURS = {"drop": "green", "isolate": "yellow", "keep": "blue"}

Parts = Iterator[Text | Table]


def show(report: Report, console: Console) -> None:
    page = _Page(report, min(WIDTH, console.width) if console.is_terminal else WIDTH)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    for part in page.parts():
        console.print(part, soft_wrap=isinstance(part, Text))


class _Page:
    def __init__(self, report: Report, width: int) -> None:
        self._report, self._width = report, width
        self._names, self._verdicts = words.ShortNames(report), words.verdict_of(report)

    def parts(self) -> Parts:
        report = self._report
        yield self._prose(words.setting(report), "bold")
        if report.rank_groups:
            for group in report.rank_groups:
                yield from self._steps(group.kinds, group.breaks, f" on {name_ranks(group.ranks)}")
        else:
            yield from self._steps(report.kinds, report.breaks, "")
        if words.is_lazy(report):
            others = [(row, row.calls, row.launches) for row in report.breaks if not row.per_step and row.launches]
            yield from self._breaks("Launches outside the typical step, in the whole run", others)
        if report.compiled:
            yield from self._compiled(report.compiled)
        yield from self._line_counts("Costs after warm-up, in all", report.after_warm_up)
        yield from self._line_counts("Gaps in the trace", report.gaps)
        if report.sites:
            yield _heading("Verdicts")
        for site in report.sites:
            title = _text(f"{words.where(site)}  ") + _text(site.verdict, f"bold {_COLOURS[site.verdict]}")
            yield title + _text(f"  {site.rule} ({words.GRADES[site.grade]})")
            yield from self._indented(f"{site.reason} {site.change}", site.conflict)
        yield from self._findings("Opportunities", report.opportunities, "yellow")
        yield from self._findings("Hazards", report.findings, "bold red")
        if report.diagnosis:
            yield _heading("The program did not finish")
            yield _text(report.diagnosis)
        yield from self._summary()

    def _summary(self) -> Parts:
        report, period = self._report, words.period(self._report)
        yield _text("")
        if words.is_lazy(report):
            yield _text(f"Launches {period}: {words.launch_counts(report.launches)}", "bold")
            for group in report.rank_groups:
                yield _text(f"    on {name_ranks(group.ranks)}: {words.launch_counts(group.launches)}")
        elif report.compiled and (kind := words.headline_kind(report)) and kind.per_step:
            yield _text(f"{period.capitalize()}: {words.compiled_counts(kind.per_step)}", "bold")
        yield from map(self._prose, words.notes(report))
        if report.ranks and not report.findings:
            yield _text("No hazard found in the trace.")

    def _steps(self, kinds: list[StepKind], breaks: list[BreakRow], where: str) -> Parts:
        report = self._report
        if report.steps and (words.is_lazy(report) or report.compiled):
            headings, per_step, rows = words.kinds_table(report, kinds)
            yield _heading(f"Steps{where}")
            units = ["", "", *["\nper step"] * per_step, *["\nin all"] * (len(headings) - per_step - 2)]
            table = _table([heading + unit for heading, unit in zip(headings, units, strict=True)], range(1, 99))
            for cells, is_headline in rows:
                table.add_row(*map(_text, [cells[0] + " *" * is_headline, *cells[1:]]), style="bold" * is_headline)
            yield table
        if words.is_lazy(report):
            typical = [(row, row.per_step, row.launches_per_step) for row in breaks if row.per_step]
            yield from self._breaks(f"Breaks {words.period(report)}{' *' * bool(report.steps)}{where}", typical)

    def _breaks(self, heading: str, rows: list[tuple[BreakRow, int, int]]) -> Parts:
        table = _table(["Line", "Module", "Cause", "Breaks", "Launches", "Verdict"], (3, 4))
        for row, breaks, launches in rows:
            verdict = self._verdicts.get((row.cause, row.file, row.line), "")
            cells = (self._names.of(row.file, row.line), row.module, row.cause, f"{breaks:,}", f"{launches:,}")
            table.add_row(
                *map(_text, cells), _text(verdict, _COLOURS.get(verdict, "")), style="" if launches else "dim"
            )
        yield from (_heading(heading), table) if rows else ()

    def _compiled(self, compiled: Compiled) -> Parts:
        yield from self._line_counts(f"Regions {words.period(self._report)} *", compiled.regions)
        yield from self._line_counts("Graph breaks that Dynamo met", compiled.graph_breaks)
        if compiled.replay:
            yield _heading("Replay")
        for verdict in compiled.replay:
            outcome = "replayed" if verdict.replayed else "guarded"
            yield self._prose(f"{words.layer_list(verdict.layers)}: {outcome}, because {verdict.reason}.")

    def _line_counts(self, heading: str, rows: list[LineCount]) -> Parts:
        detailed = any(row.detail for row in rows)
        table = _table(["Line", "Module", "What", "Count", *["Detail"] * detailed], (3,))
        for row in rows:
            cells = (self._names.of(row.file, row.line), row.module, row.what, f"{row.count:,}")
            table.add_row(*map(_text, (*cells, *[row.detail] * detailed)))
        yield from (_heading(heading), table) if rows else ()

    def _findings(self, heading: str, findings: list[Finding], style: str) -> Parts:
        if findings:
            yield _heading(heading)
        for finding in findings:
            title = _text(f"{words.where(finding)}  ") + _text(finding.rule, style)
            yield title + _text(f"  on {name_ranks(finding.ranks)}")
            yield from self._indented(finding.reason, finding.conflict)

    def _indented(self, reason: str, accesses: Iterable[Place]) -> Parts:
        yield self._prose(reason, indent="    ")
        for place in accesses:
            at = f" at {words.where(place)}" if place.file else ""
            yield _text(f"    - {place.what}{at}" + (f" in {place.module}" if place.module else ""))

    def _prose(self, text: str, style: str = "", indent: str = "") -> Text:
        options = {"initial_indent": indent, "subsequent_indent": indent}
        return _text(textwrap.fill(text, self._width, break_long_words=False, break_on_hyphens=False, **options), style)  # type: ignore[arg-type]


def _table(headings: list[str], numbers: Sequence[int]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index in numbers else "left", overflow="fold")
    return table


def _heading(text: str) -> Text:
    return Text(f"\n{text}", style="bold")


def _text(text: str, style: str = "") -> Text:
    return Text.assemble((words.printable(text), style))
