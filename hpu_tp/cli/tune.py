"""hpu-tp tune"""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from hpu_tp.cli import workloads as shared
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.settings import Settings, given_values


def tune(
    command: shared.Command = None,
    plan: Annotated[Path, typer.Option(metavar="FILE", help="Where to write the plan.")] = Path("plan.json"),
    probe: Annotated[
        Path | None, typer.Option(metavar="FILE", help="From hpu-tp probe: distrust the rules that it contradicts.")
    ] = None,
    repeats: Annotated[int, typer.Option(metavar="N", help="Clean runs that the plan must pass.")] = 20,
    emulate: shared.Emulate = False,
    nproc: shared.Nproc = 2,
    output: shared.OutputFile = None,
    model: shared.Model = None,
    layers: shared.Layers = None,
    dtype: shared.DtypeOption = None,
    expert_parallel: shared.ExpertParallel = False,
    no_reference: shared.NoReference = False,
    no_stock: shared.NoStock = False,
    timeout: shared.Timeout = None,
    tolerance: shared.Tolerance = None,
) -> None:
    """Find the breaks that can go on this machine, and write them to a plan. Run it again to resume."""
    from hpu_tp.checks.tune import tuner as tuning
    from hpu_tp.checks.verify.verifier import Verifier
    from hpu_tp.reports.verify import render_checks, render_tuned

    shared.check_count("--repeats", repeats)
    shared.check_writable("--plan", plan)
    if output and output.resolve() == plan.resolve():
        raise InputError(f"the plan would overwrite the command's output {output}: give --plan another file")
    choice = shared.Choice(
        command=command,
        emulate=emulate,
        nproc=nproc,
        output=output,
        model=model,
        layers=layers,
        dtype=dtype,
        expert_parallel=expert_parallel,
        no_reference=no_reference,
        timeout=timeout,
        tolerance=tolerance,
    )
    given = given_values()
    doubts = tuning.read_doubts(probe or given.get("probe"))
    qk_norm = given.get("qk_norm", Settings().qk_norm if command else "adaptive")
    with choice.workload() as workload, shared.progress_bar() as show:
        verifier = Verifier(workload, qk_norm, use_stock=not no_stock, on_progress=show)
        tuned = tuning.tune(verifier, plan, repeats, doubts) if verifier.ok else None
    Console().print(render_checks(verifier), soft_wrap=True)
    if tuned is None:
        raise HpuTpError("no plan was written, because a check failed before any break was removed")
    Console().print(render_tuned(tuned, plan), soft_wrap=True)
