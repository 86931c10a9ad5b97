"""A benchmark's tables, for the terminal."""

from typing import NamedTuple

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from hpu_tp.checks.bench.results import BenchReport, Spread, Table

_SPREAD = "Cells are medians, with the quartiles in brackets."


class Cells(NamedTuple):
    headings: list[str]
    rows: list[list[str]]


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def cell_text(spread: Spread) -> str:
    quartiles = f" ({number(spread.low)} to {number(spread.high)})" if spread.low != spread.high else ""
    return number(spread.median) + quartiles


def cells_of(table: Table) -> Cells:
    columns = list(next(iter(table.rows.values())))
    return Cells(["", *columns], [[name, *(cell_text(row[c]) for c in columns)] for name, row in table.rows.items()])


def render(report: BenchReport) -> Group:
    parts: list[RenderableType] = []
    for figure in report.figures.values():
        for table in figure.tables:
            parts += [Text(f"{table.title} [{table.source}]", style="bold"), rich_table(cells_of(table))]
        parts += [Text(note, overflow="ignore", no_wrap=True) for note in figure.notes]
    if any(table.source.startswith("timed") for figure in report.figures.values() for table in figure.tables):
        parts.append(Text(f"{_SPREAD} {report.machine}."))
    return Group(*parts)


def rich_table(cells: Cells) -> RichTable:
    table = RichTable(box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
    # In a narrow terminal the headings give way, and not a variant's name.
    table.add_column(Text(cells.headings[0]), no_wrap=True)
    for heading in cells.headings[1:]:
        table.add_column(Text(heading), justify="right", overflow="fold")
    for row in cells.rows:
        table.add_row(*(Text(cell) for cell in row))
    return table
