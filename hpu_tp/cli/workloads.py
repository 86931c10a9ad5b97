"""The options that `verify` and `tune` share, and the workload that they choose."""

import contextlib
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from hpu_tp.cli.demo import Dtype
from hpu_tp.errors import InputError

if TYPE_CHECKING:
    from hpu_tp.checks.verify.verifier import OnProgress
    from hpu_tp.checks.verify.workload import Workload

_MAX_LAYERS = 1000
_MAX_REPEATS = 10_000_000

Command = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[-- COMMAND...]",
        help="Your own workload, in place of the built-in MiniMax-M2: any command, or a .py script to run on N ranks.",
    ),
]
Emulate = Annotated[bool, typer.Option("--emulate", help="Run on the emulator instead of a Gaudi.")]
Nproc = Annotated[int, typer.Option("--nproc", "--tp", metavar="N", help="Ranks, for MiniMax-M2 or a .py script.")]
OutputFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Compare this file that the command writes, not what it prints.")
]
Model = Annotated[Path | None, typer.Option(metavar="DIR", help="A checkpoint, in place of a narrow random one.")]
Layers = Annotated[int | None, typer.Option(metavar="N", help="Layers to run: by default 62, or all of --model's.")]
DtypeOption = Annotated[Dtype | None, typer.Option(case_sensitive=False, help="Of MiniMax-M2. Default: float32.")]
ExpertParallel = Annotated[bool, typer.Option("--expert-parallel", help="Give each rank whole experts.")]
NoReference = Annotated[
    bool, typer.Option("--no-reference", help="Skip unsharded maths, for a model too large for it.")
]
NoStock = Annotated[bool, typer.Option("--no-stock", help="Compare with mode safe, where stock's own answers differ.")]
Timeout = Annotated[
    float | None,
    typer.Option(metavar="S", help="A hang is S seconds without progress. For a command, it is a run longer than S."),
]
Tolerance = Annotated[float | None, typer.Option(metavar="X", help="The relative error allowed to changed arithmetic.")]


@dataclass(frozen=True, kw_only=True)
class Choice:
    command: list[str] | None
    emulate: bool
    nproc: int
    output: Path | None
    model: Path | None
    layers: int | None
    dtype: Dtype | None
    expert_parallel: bool
    no_reference: bool
    timeout: float | None
    tolerance: float | None
    soak: bool = False

    def __post_init__(self) -> None:
        for name in ("model", "layers", "dtype", "expert_parallel", "no_reference", "soak"):
            if self.command and getattr(self, name):
                raise InputError(f"--{name.replace('_', '-')} is for the built-in workload: drop it, or the command")
        if self.output and not self.command:
            raise InputError("--output names a file that your command writes: give that command after --")
        if self.layers is not None and not 1 <= self.layers <= _MAX_LAYERS:
            raise InputError(f"--layers {self.layers} is not valid: use a number from 1 to {_MAX_LAYERS}")
        if self.nproc < 2:
            raise InputError(f"--nproc {self.nproc} leaves no collectives to check: use 2 or more")
        for name in ("timeout", "tolerance"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"--{name} {value:g} is not valid: use a number above 0")

    @contextlib.contextmanager
    def workload(self) -> Iterator["Workload"]:
        if self.command:
            from hpu_tp.checks.verify.command import CommandWorkload

            yield CommandWorkload(
                self.command,
                nproc=self.nproc,
                emulate=self.emulate,
                output=self.output,
                timeout=self.timeout,
                tolerance=self.tolerance,
            )
            return
        from hpu_tp.checks.verify.minimax import MiniMaxWorkload

        with tempfile.TemporaryDirectory(prefix="hpu-tp-model-") as scratch:
            yield MiniMaxWorkload(
                Path(scratch),
                model=self.model,
                layers=self.layers,
                nproc=self.nproc,
                emulate=self.emulate,
                dtype=(self.dtype or Dtype.float32).value,
                expert_parallel=self.expert_parallel,
                use_reference=not self.no_reference,
                watch_memory=self.soak,
                timeout=self.timeout,
                tolerance=self.tolerance,
            )


def check_count(option: str, count: int | None) -> None:
    if count is not None and not 1 <= count <= _MAX_REPEATS:
        raise InputError(f"{option} {count} is not valid: use a number from 1 to {_MAX_REPEATS:,}")


def check_writable(option: str, path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: give {option} a file in a writable folder that exists")


@contextlib.contextmanager
def progress_bar() -> Iterator["OnProgress"]:
    """A bar on a terminal. A log gets a line for each tenth of each stage."""
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    logged: tuple[str, int] | None = None
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Preparing", total=1)

        def show(doing: str, done: int, total: int) -> None:
            nonlocal logged
            bar.update(task, description=doing, completed=done, total=total)
            tenths = min(10, 10 * done // total)
            if not console.is_terminal and logged != (doing, tenths):
                logged = doing, tenths
                print(f"[{'#' * tenths:.<10}] {doing}: {done}/{total}", file=sys.stderr, flush=True)

        yield show
