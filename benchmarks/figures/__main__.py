"""python -m benchmarks.figures"""

import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from benchmarks.figures import page
from benchmarks.figures.targets import FIGURES, JudgedFigure
from hpu_tp.checks.bench.figures import run_bench
from hpu_tp.cli import bench
from hpu_tp.cli import workloads as shared
from hpu_tp.cli.outputs import check_outputs, check_replaceable, checkpoint_files, write
from hpu_tp.cli.progress import progress_bar
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.plans.documents import replace_file
from hpu_tp.reports.bench import rich_table


def figures(
    only: Annotated[list[str] | None, typer.Option(metavar="NAME,...", help=", ".join(FIGURES))] = None,
    emulate: bench.Emulate = False,
    tp: bench.TpSizes = None,
    layers: shared.Layers = None,
    batch: Annotated[int, typer.Option(metavar="N", help="Sequences in a decode step.")] = 2,
    model: shared.Model = None,
    rounds: bench.Rounds = None,
    json: bench.JsonFile = None,
    chart: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the launches as SVG.")] = None,
    markdown: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Refresh the tables in this page, or add them to it.")
    ] = None,
) -> None:
    """Measure hpu_tp's own costs, and hold them to their targets."""
    chosen = {name: FIGURES[name] for name in bench.chosen_names(only or list(FIGURES), list(FIGURES))}
    if chart and "launches" not in chosen:
        raise InputError("--chart draws the figure `launches`: add it to --only")
    check_outputs({"--json": json, "--chart": chart, "--markdown": markdown}, checkpoint_files(model))
    if markdown:
        check_replaceable("--markdown", markdown)
        _read_page(markdown)
    session = bench.open_session(emulate=emulate, tp=tp, layers=layers, batch=batch, model=model, rounds=rounds)
    with progress_bar() as show:
        report = run_bench(session, chosen, show)
    if chart and "launches" in report.figures:
        write(chart, page.chart(report.figures["launches"].tables[0]).encode())
    if markdown:  # It holds the user's own text, so a full disk must leave the old one whole.
        replace_file(markdown, page.refreshed(_read_page(markdown), report).encode())
    judged = [figure for figure in report.figures.values() if isinstance(figure, JudgedFigure)]
    grid = page.targets_grid([target for figure in judged for target in figure.targets])
    Console(width=120).print(rich_table(grid))
    bench.conclude(report, json)


def _read_page(path: Path) -> str:
    try:
        return path.read_bytes().decode() if path.exists() else ""
    except (OSError, UnicodeError):
        raise InputError(f"cannot read {path} as UTF-8: give --markdown a Markdown page, or a new file") from None


if __name__ == "__main__":
    try:
        typer.run(figures)
    except HpuTpError as error:
        print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
