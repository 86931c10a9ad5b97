"""hpu-tp demo"""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from hpu_tp.cli import workloads as shared
from hpu_tp.cli.outputs import check_outputs, checkpoint_files, write_json
from hpu_tp.cli.workloads import Dtype


def demo(
    layers: shared.Layers = None,
    tp: Annotated[int, typer.Option(metavar="N", help="Tensor-parallel ranks.")] = 2,
    model: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A Hugging Face checkpoint, in place of a narrow random one.")
    ] = None,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the results here.")] = None,
    dtype: Annotated[Dtype, typer.Option(case_sensitive=False, help="Of weights and activations.")] = Dtype.float32,
    expert_parallel: shared.ExpertParallel = False,
    no_bridge: Annotated[bool, typer.Option("--no-bridge", help="Run on plain gloo, with no launches.")] = False,
    no_reference: Annotated[
        bool, typer.Option("--no-reference", help="Compare with stock, for a model too large for transformers.")
    ] = False,
) -> None:
    """Decode MiniMax-M2 as stock vLLM does and with hpu_tp, and compare launches and answers.

    It uses the Gaudi bridge if one is installed, and otherwise the emulator.
    """
    shared.check_count("--layers", layers, shared.MAX_LAYERS)
    check_outputs({"--json": json}, checkpoint_files(model))

    from hpu_tp.checks.demo.run import run_demo
    from hpu_tp.reports.demo import render

    bar = Progress(*Progress.get_default_columns()[:3], TimeElapsedColumn(), console=Console(stderr=True))
    task = bar.add_task("", total=1)
    with ExitStack() as shown:

        def show_progress(doing: str, done: float) -> None:
            bar.update(task, description=doing, completed=done)
            if not bar.live.is_started:  # Only now, so that bad input prints its one line and nothing else.
                shown.enter_context(bar)

        result = run_demo(
            model=model,
            layers=layers,
            tp=tp,
            dtype=dtype.value,
            expert_parallel=expert_parallel,
            use_bridge=not no_bridge,
            use_reference=not no_reference,
            on_progress=show_progress,
        )
    Console().print(render(result))
    if json:
        write_json(json, result)
    if result.failures:
        raise typer.Exit(1)
