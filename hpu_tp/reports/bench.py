"""A benchmark's tables, for the terminal and for a Markdown page."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from hpu_tp.checks.bench.results import Figure, Report, Spread, Table, Target

_SPREAD = "Cells are medians, with the quartiles in brackets."


class _Grid(NamedTuple):
    headings: list[str]
    rows: list[list[str]]


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _cell(spread: Spread) -> str:
    quartiles = f" ({number(spread.low)} to {number(spread.high)})" if spread.low != spread.high else ""
    return number(spread.median) + quartiles


def _grid(table: Table) -> _Grid:
    columns = list(next(iter(table.rows.values())))
    return _Grid(["", *columns], [[name, *(_cell(row[c]) for c in columns)] for name, row in table.rows.items()])


def _targets(targets: list[Target]) -> _Grid:
    rows = [
        [each.what, _cell(each.value), f"{each.bound} {each.limit:g}", "met" if each.met else "MISSED"]
        for each in targets
    ]
    return _Grid(["Figure", "Value", "Target", "Result"], rows)


def render(report: Report) -> Group:
    parts: list[RenderableType] = []
    for figure in report.figures.values():
        for table in figure.tables:
            parts += [Text(f"{table.title} [{table.source}]", style="bold"), _rich(_grid(table))]
        parts += [Text(note, overflow="ignore", no_wrap=True) for note in figure.notes]
    targets = [target for figure in report.figures.values() for target in figure.targets]
    for source in dict.fromkeys(target.source for target in targets):
        alike = [target for target in targets if target.source == source]
        parts += [Text(f"Targets [{source}]", style="bold"), _rich(_targets(alike))]
    if any(table.source.startswith("timed") for figure in report.figures.values() for table in figure.tables):
        parts.append(Text(f"{_SPREAD} {report.machine}."))
    return Group(*parts)


def _rich(grid: _Grid) -> RichTable:
    table = RichTable(box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
    for index, heading in enumerate(grid.headings):
        table.add_column(Text(heading), justify="right" if index else "left", overflow="fold")
    for row in grid.rows:
        table.add_row(*(Text(cell, style={"met": "green", "MISSED": "bold red"}.get(cell, "")) for cell in row))
    return table


def refreshed(page: str, report: Report) -> str:
    """`page`, with each figure between its `<!-- bench NAME -->` and `<!-- end -->`, which are added if missing."""
    newline = "\r\n" if "\r\n" in page else "\n"
    for name, figure in report.figures.items():
        opening = f"<!-- bench {name} -->"
        block = "\n\n".join([opening, *_paragraphs(figure, report.machine), "<!-- end -->"]).replace("\n", newline)
        # A block that has lost its end must not swallow the text up to the next one's.
        old = re.search(rf"{re.escape(opening)}(?:(?!<!-- bench ).)*?<!-- end -->", page, re.DOTALL)
        if old:
            page = page[: old.start()] + block + page[old.end() :]
        else:
            page += newline * bool(page) + block + newline
    return page


def _paragraphs(figure: Figure, machine: str) -> Iterator[str]:
    for table in figure.tables:
        yield f"{_escaped(table.title)}. **{table.source}**" + (f" ({machine})" * table.source.startswith("timed"))
        yield _markdown(_grid(table))
    if figure.targets:
        yield _markdown(_targets(figure.targets))
    yield from (f"    {note}" if note.startswith("export ") else note for note in figure.notes)


def _markdown(grid: _Grid) -> str:
    lines = [grid.headings, ["---"] + ["--:"] * (len(grid.headings) - 1), *grid.rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _escaped(text: str) -> str:
    """A title may hold the name of the user's checkpoint."""
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(text.split()))
