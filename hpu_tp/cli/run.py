"""hpu-tp run"""

import sys
from typing import Annotated

import typer


def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python script. It needs no change.")],
    args: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="Passed on to the script.")] = None,
    emulate: Annotated[bool, typer.Option("--emulate", help="Run on the emulator instead of a Gaudi.")] = False,
    nproc: Annotated[int, typer.Option(metavar="N", help="The number of ranks.")] = 1,
    timeout: Annotated[
        float | None,
        typer.Option(
            metavar="S",
            help="End the run after S seconds without progress, start-up aside. "
            "Default: after 600, and only if a rank is waiting for a collective or the device.",
        ),
    ] = None,
) -> None:
    """Run a script on N ranks, as torchrun does, and explain a hang or a dead rank."""
    from hpu_tp.launch.ranks import Ranks

    outcome = Ranks([script, *(args or [])], nproc, emulate, timeout=timeout).run()
    if not outcome.ok:
        print(f"hpu-tp: {outcome.diagnosis}", file=sys.stderr)
        raise typer.Exit(1)
