"""hpu-tp probe"""

import math
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from hpu_tp.cli import workloads as shared
from hpu_tp.cli.outputs import check_outputs, check_replaceable
from hpu_tp.cli.progress import progress_bar
from hpu_tp.errors import HpuTpError, InputError


def probe(
    emulate: shared.Emulate = False,
    nproc: Annotated[int, typer.Option(metavar="N", help="The number of ranks.")] = 2,
    output: Annotated[Path, typer.Option(metavar="FILE", help="Where to write the findings.")] = Path("probe.json"),
    timeout: Annotated[float, typer.Option(metavar="S", help="A case that takes longer counts as a hang.")] = 60,
) -> None:
    """Check hpu_tp's model of the bridge against this machine, and time its launches."""
    from hpu_tp.checks.probe.run import Prober
    from hpu_tp.plans.probe_file import save_probe
    from hpu_tp.reports.probe import render

    if not 0 < timeout < math.inf:
        raise InputError(f"--timeout {timeout:g} is not valid: use a number of seconds above 0")
    check_outputs({"--output": output})
    check_replaceable("--output", output)
    with progress_bar() as show:
        found = Prober(nproc=nproc, emulate=emulate, timeout=timeout, on_progress=show).run()
    Console().print(render(found), soft_wrap=True)
    save_probe(found, output)
    print(f"Wrote {output}.")
    if found.failures:
        raise HpuTpError(f"this machine does not behave as predicted: please attach {output} to a bug report")
