"""The options that commands share, and the workload that they choose for `verify` and `tune`."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hpu_tp.cli.progress import progress_bar
from hpu_tp.errors import InputError
from hpu_tp.settings import Settings, given_values

if TYPE_CHECKING:
    from hpu_tp.checks.verify.verifier import Verifier
    from hpu_tp.checks.verify.workload import Workload

MAX_LAYERS = 1000
_MAX_COUNT = 10_000_000


class Dtype(str, Enum):
    float32 = "float32"
    bfloat16 = "bfloat16"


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
    """The fields are the options."""

    command: Command = None
    emulate: Emulate = False
    nproc: Nproc = 2
    output: OutputFile = None
    model: Model = None
    layers: Layers = None
    dtype: DtypeOption = None
    expert_parallel: ExpertParallel = False
    no_reference: NoReference = False
    no_stock: NoStock = False
    timeout: Timeout = None
    tolerance: Tolerance = None

    def __post_init__(self) -> None:
        check_count("--layers", self.layers, MAX_LAYERS)
        for name in ("model", "layers", "dtype", "expert_parallel", "no_reference"):
            if self.command and getattr(self, name):
                raise InputError(f"--{name.replace('_', '-')} is for the built-in workload: drop it, or the command")
        if self.output and not self.command:
            raise InputError("--output names a file that your command writes: give that command after --")
        if self.nproc < 2:
            raise InputError(f"--nproc {self.nproc} leaves no collectives to check: use 2 or more")
        for name in ("timeout", "tolerance"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"--{name} {value:g} is not valid: use a number above 0")

    @contextlib.contextmanager
    def verifier(self, *, usual_norm: str | None = None, watch_memory: bool = False) -> Iterator["Verifier"]:
        """Runs the baselines, under a progress bar. HPU_TP_QK_NORM overrides `usual_norm`."""
        from hpu_tp.checks.verify.verifier import Verifier
        from hpu_tp.launch.scratch import scratch_folder

        qk_norm = given_values().get("qk_norm", usual_norm or (Settings().qk_norm if self.command else "adaptive"))
        with scratch_folder("model") as scratch:
            workload = self._workload(scratch, watch_memory)
            with progress_bar() as show:
                yield Verifier(workload, qk_norm, use_stock=not self.no_stock, on_progress=show)

    def _workload(self, scratch: Path, watch_memory: bool) -> "Workload":
        if self.command:
            from hpu_tp.checks.verify.command import CommandWorkload

            return CommandWorkload(
                self.command,
                nproc=self.nproc,
                emulate=self.emulate,
                output=self.output,
                timeout=self.timeout,
                tolerance=self.tolerance,
            )
        from hpu_tp.checks.verify.minimax import MiniMaxWorkload

        return MiniMaxWorkload(
            scratch,
            model=self.model,
            layers=self.layers,
            nproc=self.nproc,
            emulate=self.emulate,
            dtype=(self.dtype or Dtype.float32).value,
            expert_parallel=self.expert_parallel,
            use_reference=not self.no_reference,
            watch_memory=watch_memory,
            timeout=self.timeout,
            tolerance=self.tolerance,
        )


def with_choice_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of `Choice` in place of the command's `**options`."""
    *own, _options = inspect.signature(command).parameters.values()
    signature = inspect.Signature([*own, *inspect.signature(Choice).parameters.values()])
    command.__signature__ = signature  # type: ignore[attr-defined]
    return command


def check_count(option: str, count: int | None, most: int = _MAX_COUNT) -> None:
    if count is not None and not 1 <= count <= most:
        raise InputError(f"{option} {count} is not valid: use a number from 1 to {most:,}")
