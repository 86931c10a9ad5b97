"""hpu-tp bench"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from hpu_tp import bridge
from hpu_tp.checks.vllm_engine import EngineChoice, Launcher
from hpu_tp.cli import workloads as shared
from hpu_tp.cli.outputs import check_outputs, checkpoint_files, write_json
from hpu_tp.cli.progress import progress_bar
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.plans.probe_file import load_probe
from hpu_tp.settings import Settings

if TYPE_CHECKING:
    from hpu_tp.checks.bench.results import BenchReport

FIGURES = ("launches", "graphs", "thresholds", "device")
_MAX_BATCH, _MAX_ROUNDS = 4096, 100_000
_BUILT_IN_ROUNDS = 300
_VLLM_BATCHES, _VLLM_ROUNDS, _VLLM_FILE = [1, 8, 32], 5, Path("bench.json")


def bench(
    engine_options: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ENGINE OPTIONS...]", help="For --vllm, as for vllm serve.")
    ] = None,
    vllm: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Time stock, safe and auto on your own vLLM, and write bench.json."),
    ] = None,
    prompt_tokens: Annotated[
        int | None, typer.Option(metavar="N", help="With --vllm, the length of each prompt: by default 100.")
    ] = None,
    tries: Annotated[
        list[str] | None,
        typer.Option("--try", metavar="NAME=VALUE", help="With --vllm, also time your mode with this variable."),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME,...", help="Figures to give: launches, graphs, thresholds or device."),
    ] = None,
    emulate: Annotated[bool, typer.Option("--emulate", help="Use the emulator even where there is a Gaudi.")] = False,
    tp: Annotated[
        list[int] | None,
        typer.Option(metavar="N", help="Ranks: by default 2, and for launches on the emulator also 4 and 8."),
    ] = None,
    layers: shared.Layers = None,
    batch: Annotated[
        list[int] | None,
        typer.Option(metavar="N", help="Sequences in a decode step: by default 2, and with --vllm 1, 8 and 32."),
    ] = None,
    model: shared.Model = None,
    rounds: Annotated[int | None, typer.Option(metavar="N", help="Samples of each timed variant.")] = None,
    probe: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Derive the size thresholds from this file of hpu-tp probe.")
    ] = None,
    json: shared.JsonFile = None,
) -> None:
    """Measure what hpu_tp gains: on your own vLLM with --vllm, and otherwise on the built-in MiniMax-M2.

    It uses the Gaudi bridge if one is installed, and otherwise the emulator.
    """
    for size in batch or ():
        shared.check_count("--batch", size, _MAX_BATCH)
    shared.check_count("--rounds", rounds, _MAX_ROUNDS)
    if vllm is not None:
        if only or emulate or tp or layers or model or probe:
            raise InputError(
                "--vllm takes no --only, --emulate, --tp, --layers, --model or --probe: "
                "give the engine's own options after --"
            )
        engine = EngineChoice(vllm, tuple(engine_options or ()))
        json = json or _VLLM_FILE
        _bench_vllm(engine, batch or _VLLM_BATCHES, rounds or _VLLM_ROUNDS, prompt_tokens, tries or [], json)
        return
    if tries or prompt_tokens is not None:
        raise InputError("--try and --prompt-tokens need --vllm MODEL")
    if engine_options:
        raise InputError(f"{engine_options[0]!r} is not an option of bench: engine options need --vllm MODEL")
    shared.check_count("--layers", layers, shared.MAX_LAYERS)
    probe_path = probe or Settings.from_env().probe
    check_outputs({"--json": json}, [probe_path, *checkpoint_files(model)])
    probed = load_probe(probe_path) if probe_path else None
    on_gaudi = bridge.installed() and not emulate
    usual = [name for name in FIGURES if on_gaudi or name != "device"]
    names = _chosen_names(only or (["thresholds"] if probe else usual))
    sizes = tuple(dict.fromkeys(tp or ([2] if on_gaudi or model else [2, 4, 8])))
    if min(sizes) < 2:
        raise InputError(f"--tp {min(sizes)} leaves no collectives to measure: use 2 or more")

    from hpu_tp.checks.bench.figures import BenchRequest, run_bench
    from hpu_tp.checks.built_in import BuiltIn

    # Most CPUs have no bf16 arithmetic. The bridge treats fp32 alike, so the counts are the same.
    chosen = BuiltIn.chosen(model, layers, sizes, dtype="bfloat16" if on_gaudi else "float32")
    size = batch[-1] if batch else 2
    asked = BenchRequest("gaudi" if on_gaudi else "emulator", chosen, sizes, size, rounds or _BUILT_IN_ROUNDS)
    with progress_bar() as show:
        report = run_bench(asked, names, probed, show)
    _conclude(report, json)


def _bench_vllm(
    engine: EngineChoice, batches: list[int], rounds: int, prompt_tokens: int | None, tries: list[str], json: Path
) -> None:
    from hpu_tp.checks.bench.engine_timing import TimingRequest
    from hpu_tp.checks.bench.vllm import bench_vllm, variants

    shared.check_count("--prompt-tokens", prompt_tokens)
    check_outputs({"--json": json}, [Settings.from_env().plan, *checkpoint_files(Path(engine.model))])
    chosen = variants(tries)
    request = TimingRequest(engine, tuple(batches), rounds, prompt_tokens)
    with Launcher(engine) as launcher:
        print(f"This starts vLLM {len(chosen)} times, and writes {json}.", file=sys.stderr, flush=True)
        with progress_bar() as show:
            report = bench_vllm(launcher, request, chosen, show)
    _conclude(report, json)


def _chosen_names(only: list[str]) -> list[str]:
    names = " ".join(only).replace(",", " ").lower().split()
    if not names or not set(names) <= set(FIGURES):
        raise InputError(f"--only {','.join(only)!r} is not valid: choose from {', '.join(FIGURES)}")
    return names


def _conclude(report: "BenchReport", json: Path | None) -> None:
    from hpu_tp.reports.bench import render

    Console().print(render(report), crop=False)
    if json:
        write_json(json, report)
    for name, failure in report.failures.items():
        print(f"{name}: {failure}", file=sys.stderr)
    if report.failures:
        raise HpuTpError(f"could not measure {', '.join(report.failures)}: see above")
