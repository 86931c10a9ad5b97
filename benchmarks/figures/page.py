"""The figures as blocks of a Markdown page, and the launches as a chart."""

import re
from collections.abc import Iterator
from pathlib import Path

import jinja2

from benchmarks.figures.targets import JudgedFigure, Target
from hpu_tp.checks.bench.rank import FLOOR, OPERANDS
from hpu_tp.checks.bench.results import BenchReport, Figure, Table
from hpu_tp.reports.bench import Cells, cell_text, cells_of

_WHERE = {"counted-on-emulator": "Counted on the emulator, not on a Gaudi", "counted-on-Gaudi": "Counted on a Gaudi"}


def chart(launches: Table) -> str:
    """Each bar is the highest count at any TP size."""
    counts = {
        variant: [
            round(max(cell.median for case, cell in row.items() if case.endswith(operands))) for operands in OPERANDS
        ]
        for variant, row in launches.rows.items()
    }
    floor = max(counts.pop(FLOOR))
    sizes = dict.fromkeys(case.partition(",")[0].removeprefix("TP ") for case in launches.rows[FLOOR])
    title, _, workload = launches.title.partition(": ")
    template = Path(__file__).with_name("chart.svg.jinja").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    return environment.from_string(template).render(
        title=title,
        workload=f"{workload}, TP {', '.join(sizes)}",
        where=_WHERE[launches.source],
        counts=counts,
        floor=floor,
        most=max(map(max, counts.values())),
    )


def targets_grid(targets: list[Target]) -> Cells:
    rows = [
        [each.what, cell_text(each.value), f"{each.bound} {each.limit:g}", "met" if each.met else "MISSED"]
        for each in targets
    ]
    return Cells(["Figure", "Value", "Target", "Result"], rows)


def refreshed(page: str, report: BenchReport) -> str:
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
        yield _markdown(cells_of(table))
    if isinstance(figure, JudgedFigure) and figure.targets:
        yield _markdown(targets_grid(figure.targets))
    yield from (f"    {note}" if note.startswith("export ") else note for note in figure.notes)


def _markdown(grid: Cells) -> str:
    lines = [grid.headings, ["---"] + ["--:"] * (len(grid.headings) - 1), *grid.rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _escaped(text: str) -> str:
    """A title may hold the name of the user's checkpoint."""
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(text.split()))
