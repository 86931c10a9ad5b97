"""A benchmark's tables, for the terminal."""

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from hpu_tp.checks.bench.results import BenchReport, Spread, Table

_SPREAD = "Cells are medians, with the quartiles in brackets."


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def cell_text(spread: Spread) -> str:
    quartiles = f" ({number(spread.low)} to {number(spread.high)})" if spread.low != spread.high else ""
    return number(spread.median) + quartiles


def render(report: BenchReport) -> Group:
    parts: list[RenderableType] = []
    for figure in report.figures.values():
        for table in figure.tables:
            parts += [Text(f"{table.title} [{table.source}]", style="bold"), _drawn(table)]
        parts += [Text(note, overflow="ignore", no_wrap=True) for note in figure.notes]
    if any(table.source.startswith("timed") for figure in report.figures.values() for table in figure.tables):
        parts.append(Text(f"{_SPREAD} {report.machine}."))
    return Group(*parts)


def _drawn(table: Table) -> RichTable:
    drawn = RichTable(box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
    drawn.add_column(no_wrap=True)  # In a narrow terminal the headings give way, and not a variant's name.
    columns = next(iter(table.rows.values()))
    for heading in columns:
        drawn.add_column(Text(heading), justify="right", overflow="fold")
    for name, row in table.rows.items():
        drawn.add_row(Text(name), *(cell_text(row[column]) for column in columns))
    return drawn
