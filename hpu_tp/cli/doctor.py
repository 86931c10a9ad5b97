"""hpu-tp doctor"""

from pathlib import Path
from typing import Annotated

import typer

from hpu_tp.errors import InputError


def doctor(
    script: Annotated[
        Path | None, typer.Argument(help="A Python script to search for flags that it sets too late. It is not run.")
    ] = None,
    emulate: Annotated[bool, typer.Option("--emulate", help="Check against the emulator instead of a Gaudi.")] = False,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the report here.")] = None,
) -> None:
    """Show the effective mode and versions, and find flags that conflict or come too late."""
    import msgspec
    from rich.console import Console

    from hpu_tp.checks.doctor.examine import examine
    from hpu_tp.reports.doctor import render

    if json and script and json.resolve() == script.resolve():
        raise InputError(f"--json would overwrite the script {script}: give it another file")
    checkup = examine(emulate=emulate, script=script)
    Console().print(render(checkup), soft_wrap=True)  # Remedies stay on one line, to be copied.
    if json:
        try:
            json.write_bytes(msgspec.json.format(msgspec.json.encode(checkup)) + b"\n")
        except OSError as error:
            raise InputError(f"cannot write {json} ({error.strerror}): give --json another file") from None
    if not checkup.ok:
        raise typer.Exit(1)
