"""hpu-tp doctor"""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from hpu_tp.checks.doctor.checkup import examine
from hpu_tp.checks.vllm_engine import EngineChoice
from hpu_tp.cli.outputs import check_outputs, write_json
from hpu_tp.errors import InputError
from hpu_tp.reports.doctor import render
from hpu_tp.settings import Settings


def doctor(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SCRIPT | -- ENGINE OPTIONS...]",
            help="A Python script to search for flags that it sets too late. It is not run. "
            "With --vllm, the options of `vllm serve`.",
        ),
    ] = None,
    vllm: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Also check this model's options, without loading it.")
    ] = None,
    emulate: Annotated[bool, typer.Option("--emulate", help="Check against the emulator instead of a Gaudi.")] = False,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the report here.")] = None,
) -> None:
    """Show the effective mode and versions, and find what is wrong with the flags, the host or the plan."""
    script = engine = None
    if vllm:
        engine = EngineChoice(vllm, tuple(arguments or ()))
    elif arguments:
        if len(arguments) > 1 or arguments[0].startswith("-"):
            raise InputError("doctor reads one script, and engine options need --vllm MODEL")
        script = Path(arguments[0])
    check_outputs({"--json": json}, [script, Settings.from_env().plan])
    checkup = examine(emulate=emulate, script=script, engine=engine)
    Console().print(render(checkup), soft_wrap=True)  # Remedies stay on one line, to be copied.
    if json:
        write_json(json, checkup)
    if not checkup.ok:
        raise typer.Exit(1)
