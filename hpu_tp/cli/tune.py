"""hpu-tp tune"""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from hpu_tp.cli import workloads as shared
from hpu_tp.errors import HpuTpError, InputError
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
    """Find the breaks that can go on this machine, and write them to a plan. Run it again to resume."""
    from hpu_tp.checks.tune import tuner as tuning
    from hpu_tp.reports.verify import render_checks, render_tuned

    shared.check_count("--repeats", repeats)
    shared.check_writable("--plan", plan)
    if plan.exists() and not plan.is_file():
        raise InputError(f"{plan} is not an ordinary file: give --plan one that is")
    choice = shared.Choice(**options)
    if choice.output and choice.output.resolve() == plan.resolve():
        raise InputError(f"the plan would overwrite the command's output {choice.output}: give --plan another file")
    doubts = tuning.read_doubts(probe or Settings.from_env().probe)
    with choice.verifier() as verifier:
        tuned = tuning.tune(verifier, plan, repeats, doubts) if verifier.ok else None
    Console().print(render_checks(verifier), soft_wrap=True)
    if tuned is None:
        raise HpuTpError("no plan was written, because a check failed before any break was removed")
    Console().print(render_tuned(tuned, plan), soft_wrap=True)
