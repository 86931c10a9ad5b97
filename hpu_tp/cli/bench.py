"""hpu-tp bench"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from hpu_tp import bridge
from hpu_tp.cli import workloads as shared
from hpu_tp.cli.outputs import check_outputs, check_replaceable, checkpoint_files, write, write_json
from hpu_tp.cli.progress import progress_bar
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.plans.documents import replace_file
from hpu_tp.settings import Settings

if TYPE_CHECKING:
    from hpu_tp.checks.bench.results import Report

_FIGURES = "launches, patterns, calls, gloo, tracing, graphs, emulator, batch, thresholds, depth or device"


def bench(
    only: Annotated[list[str] | None, typer.Option(metavar="NAME,...", help=f"Figures to give: {_FIGURES}.")] = None,
    emulate: Annotated[bool, typer.Option("--emulate", help="Use the emulator even where there is a Gaudi.")] = False,
    tp: Annotated[
        list[int] | None,
        typer.Option(metavar="N", help="Ranks: by default 2, and for launches on the emulator also 4 and 8."),
    ] = None,
    layers: shared.Layers = None,
    batch: Annotated[int, typer.Option(metavar="N", help="Sequences in a decode step.")] = 2,
    model: shared.Model = None,
    rounds: Annotated[int | None, typer.Option(metavar="N", help="Samples of each timed variant.")] = None,
    probe: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Derive the size thresholds from this file of hpu-tp probe.")
    ] = None,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the results here.")] = None,
    chart: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the launches as SVG.")] = None,
    markdown: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Refresh the tables in this page, or add them to it.")
    ] = None,
) -> None:
    """Compare hpu_tp with the stock calls and their alternatives, and measure its own costs.

    It uses the Gaudi bridge if one is installed, and otherwise the emulator.
    """
    from hpu_tp.checks.bench import figures
    from hpu_tp.checks.bench.session import Session
    from hpu_tp.plans.probe_file import load_probe
    from hpu_tp.reports.bench import render

    on_gaudi = bridge.installed() and not emulate
    usual = ["thresholds"] if probe else figures.ON_GAUDI if on_gaudi else figures.ON_EMULATOR
    names = list(dict.fromkeys(" ".join(only or usual).replace(",", " ").lower().split()))
    if not names or not set(names) <= figures.FIGURES.keys():
        raise InputError(f"--only {','.join(only or ())!r} is not valid: choose from {_FIGURES}")
    shared.check_count("--layers", layers, shared.MAX_LAYERS)
    shared.check_count("--batch", batch, 4096)
    shared.check_count("--rounds", rounds, 100_000)
    if chart and "launches" not in names:
        raise InputError("--chart draws the figure `launches`: add it to --only")
    probe_path = probe or Settings.from_env().probe
    check_outputs({"--json": json, "--chart": chart, "--markdown": markdown}, [probe_path, *checkpoint_files(model)])
    if markdown:
        check_replaceable("--markdown", markdown)
        _read_page(markdown)
    sizes = tuple(dict.fromkeys(tp or ([2] if on_gaudi or model else [2, 4, 8])))
    session = Session(
        backend="gaudi" if on_gaudi else "emulator",
        tp_sizes=sizes,
        layers=_checked_layers(model, layers, sizes) if names != ["thresholds"] else 0,
        batch=batch,
        rounds=rounds,
        model=str(model) if model else None,
        probe=load_probe(probe_path) if probe_path else None,
    )

    with progress_bar() as show:
        report = figures.run_bench(session, names, show)
    Console().print(render(report), crop=False)
    save(report, json=json, chart=chart, markdown=markdown)
    for name, failure in report.failures.items():
        print(f"{name}: {failure}", file=sys.stderr)
    if report.failures:
        raise HpuTpError(f"could not measure {', '.join(report.failures)}: see above")


def _checked_layers(model: Path | None, layers: int | None, sizes: tuple[int, ...]) -> int:
    from hpu_tp.checks.bench.workloads import random_config
    from hpu_tp.checks.reference import NARROW
    from hpu_tp.models.checkpoint import Checkpoint

    config = Checkpoint(model, layers=layers).config if model else random_config(layers or NARROW["num_hidden_layers"])
    for size in sizes:
        if size < 2:
            raise InputError(f"--tp {size} leaves no collectives to measure: use 2 or more")
        config.check_layout(size)
    return config.num_hidden_layers


def save(report: "Report", *, json: Path | None, chart: Path | None = None, markdown: Path | None) -> None:
    from hpu_tp.reports import bench_chart
    from hpu_tp.reports.bench import refreshed

    if json:
        write_json(json, report)
    if chart and "launches" in report.figures:
        write(chart, bench_chart.chart(report.figures["launches"].tables[0]).encode())
    if markdown:  # It holds the user's own text, so a full disk must leave the old one whole.
        replace_file(markdown, refreshed(_read_page(markdown), report).encode())


def _read_page(path: Path) -> str:
    try:
        return path.read_bytes().decode() if path.exists() else ""
    except (OSError, UnicodeError):
        raise InputError(f"cannot read {path} as UTF-8: give --markdown a Markdown page, or a new file") from None
