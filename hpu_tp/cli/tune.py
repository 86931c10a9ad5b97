"""hpu-tp tune"""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from hpu_tp.cli import workloads as shared
from hpu_tp.cli.outputs import check_outputs, check_replaceable
from hpu_tp.errors import HpuTpError
from hpu_tp.settings import Settings


@shared.with_choice_options
def tune(
    plan: Annotated[Path, typer.Option(metavar="FILE", help="Where to write the plan.")] = Path("plan.json"),
    probe: Annotated[
        Path | None, typer.Option(metavar="FILE", help="From hpu-tp probe: distrust the rules that it contradicts.")
    ] = None,
    repeats: Annotated[int, typer.Option(metavar="N", help="Clean runs that the plan must pass.")] = 20,
    **options: Any,
) -> None:
    """Find the breaks or guards that can go on this machine, and write a plan. Run it again to resume."""
    from hpu_tp.checks import tune as tuning
    from hpu_tp.reports.verify import render_checks, render_tuned

    shared.check_count("--repeats", repeats)
    choice = shared.Choice(**options)
    probe_path = probe or Settings.from_env().probe
    check_outputs({"--plan": plan}, [probe_path, *shared.files_of(options)])
    check_replaceable("--plan", plan)
    findings = tuning.read_probe(probe_path) if probe_path else None
    with choice.verifier("auto") as verifier:
        tuned = tuning.tune(verifier, plan, repeats, findings) if verifier.ok else None
    Console().print(render_checks(verifier), soft_wrap=True)
    if tuned is None:
        raise HpuTpError("no plan was written, because a check failed before any safeguard was removed")
    Console().print(render_tuned(tuned, plan), soft_wrap=True)
