"""hpu-tp doctor"""

from pathlib import Path
from typing import Annotated

import typer

from hpu_tp.cli.outputs import check_outputs, write_json


def doctor(
    script: Annotated[
        Path | None, typer.Argument(help="A Python script to search for flags that it sets too late. It is not run.")
    ] = None,
    emulate: Annotated[bool, typer.Option("--emulate", help="Check against the emulator instead of a Gaudi.")] = False,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the report here.")] = None,
) -> None:
    """Show the effective mode and versions, and find flags that conflict or come too late."""
    from rich.console import Console

    from hpu_tp.checks.doctor import examine
    from hpu_tp.reports.doctor import render

    check_outputs({"--json": json}, [script])
    checkup = examine(emulate=emulate, script=script)
    Console().print(render(checkup), soft_wrap=True)  # Remedies stay on one line, to be copied.
    if json:
        write_json(json, checkup)
    if not checkup.ok:
        raise typer.Exit(1)
