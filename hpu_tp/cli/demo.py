"""hpu-tp demo"""

from typing import Annotated

import typer
from rich.console import Console

from hpu_tp.cli import workloads as shared
from hpu_tp.cli.outputs import check_outputs, checkpoint_files, write_json
from hpu_tp.cli.progress import progress_bar
from hpu_tp.cli.workloads import Dtype


def demo(
    layers: shared.Layers = None,
    tp: Annotated[int, typer.Option(metavar="N", help="Tensor-parallel ranks.")] = 2,
    model: shared.Model = None,
    json: shared.JsonFile = None,
    dtype: Annotated[Dtype, typer.Option(case_sensitive=False, help="Of weights and activations.")] = Dtype.float32,
    expert_parallel: shared.ExpertParallel = False,
    no_bridge: Annotated[bool, typer.Option("--no-bridge", help="Run on plain gloo, with no launches.")] = False,
    no_reference: Annotated[
        bool, typer.Option("--no-reference", help="Compare with the row fork, for a model too large for transformers.")
    ] = False,
) -> None:
    """Decode MiniMax-M2 as vllm-fork does and with hpu_tp, and compare launches and answers.

    It uses the Gaudi bridge if one is installed, and otherwise the emulator.
    """
    shared.check_count("--layers", layers, shared.MAX_LAYERS)
    check_outputs({"--json": json}, checkpoint_files(model))

    from hpu_tp.checks.built_in import BuiltIn
    from hpu_tp.checks.demo import run_demo
    from hpu_tp.reports.demo import render

    chosen = BuiltIn.chosen(model, layers, [tp], dtype=dtype.value, expert_parallel=expert_parallel)
    with progress_bar() as show:
        result = run_demo(chosen, tp, use_bridge=not no_bridge, use_reference=not no_reference, on_progress=show)
    Console().print(render(result))
    if json:
        write_json(json, result)
    if result.failures:
        raise typer.Exit(1)
