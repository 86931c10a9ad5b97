"""hpu-tp bench"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from hpu_tp import bridge
from hpu_tp.cli import workloads as shared
from hpu_tp.cli.outputs import check_outputs, checkpoint_files, write_json
from hpu_tp.cli.progress import progress_bar
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.settings import Settings

if TYPE_CHECKING:
    from hpu_tp.checks.bench.results import Report
    from hpu_tp.checks.bench.session import Session

Emulate = Annotated[bool, typer.Option("--emulate", help="Use the emulator even where there is a Gaudi.")]
TpSizes = Annotated[
    list[int] | None,
    typer.Option(metavar="N", help="Ranks: by default 2, and for launches on the emulator also 4 and 8."),
]
BatchSize = Annotated[int, typer.Option(metavar="N", help="Sequences in a decode step.")]
Rounds = Annotated[int | None, typer.Option(metavar="N", help="Samples of each timed variant.")]
JsonFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the results here.")]


def bench(
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME,...", help="Figures to give: launches, graphs, thresholds or device."),
    ] = None,
    emulate: Emulate = False,
    tp: TpSizes = None,
    layers: shared.Layers = None,
    batch: BatchSize = 2,
    model: shared.Model = None,
    rounds: Rounds = None,
    probe: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Derive the size thresholds from this file of hpu-tp probe.")
    ] = None,
    json: JsonFile = None,
) -> None:
    """Compare hpu_tp with the stock calls and their alternatives.

    It uses the Gaudi bridge if one is installed, and otherwise the emulator.
    """
    from hpu_tp.checks.bench import figures
    from hpu_tp.plans.probe_file import load_probe

    probe_path = probe or Settings.from_env().probe
    check_outputs({"--json": json}, [probe_path, *checkpoint_files(model)])
    session = open_session(emulate=emulate, tp=tp, layers=layers, batch=batch, model=model, rounds=rounds)
    session.probe = load_probe(probe_path) if probe_path else None
    usual = [name for name in figures.FIGURES if name != "device" or session.backend == "gaudi"]
    names = chosen_names(only or (["thresholds"] if probe else usual), list(figures.FIGURES))
    with progress_bar() as show:
        report = figures.run_bench(session, {name: figures.FIGURES[name] for name in names}, show)
    conclude(report, json)


def chosen_names(only: list[str], known: list[str]) -> list[str]:
    names = " ".join(only).replace(",", " ").lower().split()
    if not names or not set(names) <= set(known):
        raise InputError(f"--only {','.join(only)!r} is not valid: choose from {', '.join(known)}")
    return names


def open_session(
    *, emulate: bool, tp: list[int] | None, layers: int | None, batch: int, model: Path | None, rounds: int | None
) -> "Session":
    from hpu_tp.checks.bench.rank import random_config
    from hpu_tp.checks.bench.session import Session
    from hpu_tp.checks.reference import NARROW
    from hpu_tp.models.checkpoint import Checkpoint

    shared.check_count("--layers", layers, shared.MAX_LAYERS)
    shared.check_count("--batch", batch, 4096)
    shared.check_count("--rounds", rounds, 100_000)
    on_gaudi = bridge.installed() and not emulate
    sizes = tuple(dict.fromkeys(tp or ([2] if on_gaudi or model else [2, 4, 8])))
    config = Checkpoint(model, layers=layers).config if model else random_config(layers or NARROW["num_hidden_layers"])
    for size in sizes:
        if size < 2:
            raise InputError(f"--tp {size} leaves no collectives to measure: use 2 or more")
        config.check_layout(size)
    return Session(
        backend="gaudi" if on_gaudi else "emulator",
        tp_sizes=sizes,
        layers=config.num_hidden_layers,
        batch=batch,
        rounds=rounds,
        model=str(model) if model else None,
    )


def conclude(report: "Report", json: Path | None) -> None:
    from hpu_tp.reports.bench import render

    Console().print(render(report), crop=False)
    if json:
        write_json(json, report)
    for name, failure in report.failures.items():
        print(f"{name}: {failure}", file=sys.stderr)
    if report.failures:
        raise HpuTpError(f"could not measure {', '.join(report.failures)}: see above")
