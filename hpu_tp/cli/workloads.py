"""The options that commands share, and the workload that they choose for `verify` and `tune`."""

import contextlib
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hpu_tp import bridge
from hpu_tp.checks.vllm_engine import EngineChoice, Launcher
from hpu_tp.cli.outputs import checkpoint_files
from hpu_tp.cli.progress import progress_bar
from hpu_tp.errors import InputError
from hpu_tp.launch.scratch import unwinding_on_signals
from hpu_tp.settings import Mode, QkNorm, Settings, given_values
from hpu_tp.version import is_emulated

if TYPE_CHECKING:
    from hpu_tp.checks.verify.verifier import Verifier
    from hpu_tp.checks.verify.workload import Workload

MAX_LAYERS = 1000
_MAX_COUNT = 10_000_000


class Dtype(str, Enum):
    float32 = "float32"
    bfloat16 = "bfloat16"


Emulate = Annotated[bool, typer.Option("--emulate", help="Run on the emulator instead of a Gaudi.")]
JsonFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the results here.")]
Model = Annotated[Path | None, typer.Option(metavar="DIR", help="A checkpoint, in place of a narrow random one.")]
Layers = Annotated[int | None, typer.Option(metavar="N", help="Layers to run: by default 62, or all of --model's.")]
ExpertParallel = Annotated[bool, typer.Option("--expert-parallel", help="Give each rank whole experts.")]


@dataclass(frozen=True, kw_only=True)
class Choice:
    """The fields are the options."""

    command: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[-- COMMAND...]",
            help="With --vllm, the options of `vllm serve`. Otherwise your own workload, in place of the built-in "
            "MiniMax-M2: any command, or a .py script to run on N ranks.",
        ),
    ] = None
    vllm: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Run this model on your own vLLM. Its options follow --.")
    ] = None
    emulate: Emulate = False
    nproc: Annotated[int, typer.Option("--nproc", "--tp", metavar="N", help="Ranks, for MiniMax-M2 or a script.")] = 2
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Compare this file that the command writes, not what it prints.")
    ] = None
    model: Model = None
    layers: Layers = None
    dtype: Annotated[Dtype | None, typer.Option(case_sensitive=False, help="Of MiniMax-M2. Default: float32.")] = None
    expert_parallel: ExpertParallel = False
    no_reference: Annotated[
        bool, typer.Option("--no-reference", help="Skip unsharded maths, for a model too large for it.")
    ] = False
    no_off: Annotated[
        bool, typer.Option("--no-off", "--no-stock", help="Skip mode off, where rounding changes the generated text.")
    ] = False
    timeout: Annotated[
        float | None,
        typer.Option(metavar="S", help="A hang is S seconds without progress. For vLLM or a command, a run over S."),
    ] = None
    tolerance: Annotated[float | None, typer.Option(metavar="X", help="The error allowed to other arithmetic.")] = None

    def __post_init__(self) -> None:
        check_count("--layers", self.layers, MAX_LAYERS)
        for name in ("model", "layers", "dtype", "expert_parallel", "no_reference"):
            if not self.is_built_in and getattr(self, name):
                other = "or the command" if self.vllm is None else "and give vLLM's own options after --"
                raise InputError(f"--{name.replace('_', '-')} is for the built-in workload: drop it, {other}")
        if self.vllm is not None:
            self._check_vllm(self.vllm)
        if self.output and not self.command:
            raise InputError("--output names a file that your command writes: give that command after --")
        if self.nproc < 2:
            raise InputError(f"--nproc {self.nproc} leaves no collectives to check: use 2 or more")
        for name in ("timeout", "tolerance"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"--{name} {value:g} is not valid: use a number above 0")

    def _check_vllm(self, model: str) -> None:
        if not model.strip() or model.startswith("-"):
            raise InputError("--vllm needs a model: give its folder or name, as to `vllm serve`")
        if model.startswith((".", "/", "~")) and not Path(model).exists():
            raise InputError(f"there is no model at {model}: give --vllm its folder or name, as to `vllm serve`")
        if self.output or self.nproc != Choice.nproc:
            raise InputError("--vllm takes no --output or --nproc: after --, give vLLM its --tensor-parallel-size")
        if self.emulate and not is_emulated(bridge.version()):
            raise InputError("--emulate cannot set vLLM up: drop it, and put scripts/emulate-vllm before the command")

    @property
    def is_built_in(self) -> bool:
        return not self.command and self.vllm is None

    @contextlib.contextmanager
    def verifier(self, boldest: Mode, *, usual_norm: str | None = None) -> Iterator["Verifier"]:
        """Runs the baselines, under a progress bar. HPU_TP_QK_NORM overrides `usual_norm`."""
        from hpu_tp.checks.verify.verifier import Verifier

        qk_norm = given_values().get("qk_norm", usual_norm or Settings().qk_norm)
        with unwinding_on_signals(), contextlib.ExitStack() as stack:
            launcher = None
            if self.vllm:
                launcher = stack.enter_context(Launcher(EngineChoice(self.vllm, tuple(self.command or ()))))
                starts = "once" if self.no_off else "twice, in mode off and with hpu_tp at work"
                print(f"This starts vLLM {starts}, and again after any hang, crash or lasting fault.", file=sys.stderr)
            workload = stack.enter_context(contextlib.closing(self._workload(launcher, boldest, qk_norm)))
            show = stack.enter_context(progress_bar())
            verifier = Verifier(workload, qk_norm, use_off=not self.no_off, on_progress=show)
            yield verifier
            if launcher:
                launcher.has_failed = not verifier.ok

    def _workload(self, launcher: Launcher | None, boldest: Mode, qk_norm: QkNorm) -> "Workload":
        limits: dict[str, Any] = {"timeout": self.timeout, "tolerance": self.tolerance}
        if launcher:
            from hpu_tp.checks.verify.vllm import VllmWorkload

            return VllmWorkload(launcher, boldest, qk_norm, **limits)
        if self.command:
            from hpu_tp.checks.verify.command import CommandWorkload

            return CommandWorkload(self.command, self.nproc, self.emulate, self.output, **limits)
        from hpu_tp.checks.built_in import BuiltIn
        from hpu_tp.checks.verify.minimax import MiniMaxWorkload

        dtype = (self.dtype or Dtype.float32).value
        model = BuiltIn.chosen(self.model, self.layers, [self.nproc], dtype=dtype, expert_parallel=self.expert_parallel)
        return MiniMaxWorkload(model, self.nproc, self.emulate, use_reference=not self.no_reference, **limits)


def files_of(options: Mapping[str, Any]) -> list[str | Path | None]:
    """What the workload of these options of `Choice` reads or writes, as far as is known."""
    model = Path(options["vllm"]) if options["vllm"] else options["model"]
    return [options["output"], *(options["command"] or ()), *checkpoint_files(model)]


def with_choice_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of `Choice` in place of the command's `**options`."""
    *own, _options = inspect.signature(command).parameters.values()
    signature = inspect.Signature([*own, *inspect.signature(Choice).parameters.values()])
    command.__signature__ = signature  # type: ignore[attr-defined]
    return command


def check_count(option: str, count: int | None, most: int = _MAX_COUNT) -> None:
    if count is not None and not 1 <= count <= most:
        raise InputError(f"{option} {count} is not valid: use a number from 1 to {most:,}")
