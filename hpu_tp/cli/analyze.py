"""hpu-tp analyze"""

from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.console import Console

from hpu_tp.cli.outputs import check_outputs, write, write_json
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.settings import Settings


def analyze(
    context: typer.Context,
    script: Annotated[
        Path, typer.Argument(metavar="SCRIPT", help="A Python script, which needs no change, or a saved trace.")
    ],
    args: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="Passed on to the script.")] = None,
    emulate: Annotated[bool, typer.Option("--emulate", help="Run on the emulator instead of a Gaudi.")] = False,
    nproc: Annotated[int, typer.Option(metavar="N", help="The number of ranks.")] = 1,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the report as JSON.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write it as one web page.")] = None,
    perfetto: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a timeline for ui.perfetto.dev.")
    ] = None,
    max_launches: Annotated[
        int | None, typer.Option(metavar="N", help="Exit with status 1 if a step takes more launches.")
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(
            metavar="S",
            help="End the run after S seconds without progress, start-up aside. "
            "Default: 15 on the emulator and 600 on a device, and only if a rank is waiting.",
        ),
    ] = None,
    save_trace: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep the ranks' traces here.")] = None,
    probe: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="From hpu-tp probe: use its costs and contradictions. Default: HPU_TP_PROBE."
        ),
    ] = None,
) -> None:
    """Show what each step of a script or a saved trace costs the host, and find its hazards."""
    from hpu_tp.analysis.explain import explain
    from hpu_tp.analysis.trace_file import load_traces, trace_files
    from hpu_tp.checks.analyze import TracedRun, failures, is_script, record_script
    from hpu_tp.checks.probe.advice import caveats, explain_with_probe
    from hpu_tp.plans.probe_file import load_probe
    from hpu_tp.reports import analysis_html, analysis_perfetto, analysis_terminal

    runs_script = is_script(script)
    if args and not runs_script:
        # A trace takes no arguments of its own, so these are our options, typed after it.
        given = {name: value for name, value in context.params.items() if name not in ("script", "args")}
        with context.command.make_context(
            context.info_name, [*args, "--", str(script)], context.parent, default_map=given
        ) as reordered:
            if Path(reordered.params["script"]) != script or reordered.params["args"]:
                raise InputError(f"unexpected argument {args[0]!r}: give one trace file, or the folder with them all")
            context.command.invoke(reordered)
        return
    if save_trace and not runs_script:
        raise InputError(f"{script} is a saved trace already: leave out --save-trace")
    if max_launches is not None and max_launches < 0:
        raise InputError(f"--max-launches {max_launches} is not valid: use 0 or more")
    inputs = trace_files(script) if script.is_dir() else [script]
    settings = Settings.from_env()
    probe = probe or (Path(settings.probe) if settings.probe else None)
    check_outputs({"--json": json, "--html": html, "--perfetto": perfetto}, [*inputs, *(args or ()), probe])
    probed = load_probe(probe) if probe else None

    if runs_script:
        keep_in = save_trace or (Path(settings.trace) if settings.trace else None)
        command = [str(script), *(args or [])]
        recording = record_script(command, nproc=nproc, emulate=emulate, timeout=timeout, keep_in=keep_in)
    else:
        recording = TracedRun(load_traces(script))
    if probed:
        explanation = explain_with_probe(recording.traces, settings.isolate_bytes, probed)
    else:
        explanation = explain(recording.traces, settings.isolate_bytes)
    report = msgspec.structs.replace(explanation.report, diagnosis=recording.diagnosis)

    analysis_terminal.show(report, Console())
    for caveat in caveats(probed, report.stack) if probed else ():
        print(caveat)
    if json:
        write_json(json, report)
    if html:
        write(html, analysis_html.render(report, script.absolute().name).encode(errors="replace"))
    if perfetto:
        write(perfetto, analysis_perfetto.render(explanation.ranks))
    if reasons := failures(report, max_launches):
        raise HpuTpError("; ".join(reasons))
