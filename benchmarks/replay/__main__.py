"""Times a decode step of vllm-gaudi's MiniMax-M2 under Intel's compile backend, with recipes that do nothing."""

import argparse
import gc
import multiprocessing
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks.replay import backend, model, variants
from hpu_tp.launch.scratch import scratch_folder
from hpu_tp.settings import Settings

BATCH = 8
LEARNING_STEPS = 8
MS_PER_INPUT = 0.25e-3  # The bridge's C++, which does not run here, converts each input of each launch.
PERIOD = Settings().replay_audit
# With the steps of one turn. Replay's are a whole period, so that each layer is audited once.
VARIANTS = {
    "guarded": (variants.guarded, 8),
    "VLLM_FULL_WARMUP": (variants.full_warmup, 4),
    "rewritten code": (variants.rewritten, 32),
    "bound arguments": (variants.bound, 32),
    "replay": (variants.replay, PERIOD),
    "floor": (variants.floor, 64),
    "stacked, guarded": (variants.stacked, 8),
    "stacked, replay": (variants.stacked_replay, PERIOD),
}


def in_a_fork(work: Callable[..., None], *args: Any) -> Connection:
    """Each variant has a process of its own, so that none slows another through Dynamo's state."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    context.Process(target=work, args=(theirs, *args), daemon=True).start()
    theirs.close()
    return ours


def answer(connection: Connection) -> Any:
    if not connection.poll(1800):
        raise TimeoutError("a variant has not answered for half an hour")
    return connection.recv()


def take_turns(connection: Connection, runner: Any, name: str) -> None:
    prepare, steps = VARIANTS[name]
    inputs = model.decode_inputs(BATCH, 1)
    step = prepare(runner, lambda: model.step(runner, inputs))
    for _ in range(LEARNING_STEPS):
        backend.RECIPES.forget_results()
        step()
    checks, launches = [], []
    torch._C._dynamo.eval_frame.set_guard_complete_hook(lambda passed: checks.append(passed) or passed)
    backend.RECIPES.input_counts = launches
    step()
    backend.RECIPES.input_counts = None
    torch._C._dynamo.eval_frame.set_guard_complete_hook(None)
    connection.send((len(checks), sum(launches)))
    while connection.recv():
        step()  # The other variants have emptied the processor's caches.
        start = time.process_time()
        for _ in range(steps):
            step()
        connection.send(1e3 * (time.process_time() - start) / steps)


def time_variants(runner: Any, rounds: int, names: list[str]) -> None:
    forks = {name: in_a_fork(take_turns, runner, name) for name in names}
    counts = {name: answer(fork) for name, fork in forks.items()}
    times: dict[str, list[float]] = {name: [] for name in forks}
    for _ in range(rounds):
        for name, fork in forks.items():
            fork.send(True)
            times[name].append(answer(fork))
    totals = {name: [ms + counts[name][1] * MS_PER_INPUT for ms in values] for name, values in times.items()}
    print("| Variant | Guard checks | Inputs | Python ms: median (least to most) | With the inputs | Gain |")
    print("|---|---|---|---|---|---|")
    for name, values in times.items():
        forks[name].send(False)
        checks, inputs = counts[name]
        gain = statistics.median(first / ours for first, ours in zip(totals[names[0]], totals[name], strict=True))
        spread = f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"
        print(f"| {name} | {checks} | {inputs} | {spread} | {statistics.median(totals[name]):.2f} | {gain:.2f} |")


def compare_results(connection: Connection, runner: Any) -> None:
    """With recipes that compute. A second run writes the same values to the cache as the first."""
    backend.RECIPES.computing = True
    steps = [model.decode_inputs(BATCH, position) for position in range(LEARNING_STEPS)]
    expected = [model.step(runner, inputs) for inputs in steps]
    replayer = variants.start_replay(runner)
    equal = all(torch.equal(model.step(runner, inputs), logits) for inputs, logits in zip(steps, expected, strict=True))
    connection.send(equal and replayer.replayed_steps)


def build(options: argparse.Namespace, folder: Path) -> Any:
    from vllm.config import set_current_vllm_config

    if options.qk_norm != "stock":
        from hpu_tp.collectives import startup
        from hpu_tp.integrations.vllm import register
        from hpu_tp.integrations.vllm.layer_factors import LayerFactors

        startup.agree = lambda group, statement, seconds: statement  # There is no other rank to meet.
        LayerFactors.fill = lambda factors: None  # Nor are there its heads, and the time does not depend on the values.
        os.environ.update(HPU_TP_MODE="safe", HPU_TP_QK_NORM=options.qk_norm)
        register()
    config = model.configure(options.layers, options.experts, folder)
    with set_current_vllm_config(config), torch.no_grad():
        model.join_group()
        runner = model.load_runner(config)
    norm = getattr(runner.model.model.model.layers[0].self_attn, "qk_norm", None)
    if options.qk_norm != getattr(norm, "strategy", "stock"):
        sys.exit(f"The plugin has not applied the q/k norm {options.qk_norm}.")
    with set_current_vllm_config(config), torch.inference_mode():
        model.step(runner, model.decode_inputs(BATCH, 0))  # It sets attributes, which would cost a compilation.
        runner._maybe_compile()
        for batch in (BATCH // 2, BATCH):  # As in any server, the second bucket makes the sizes symbolic.
            backend.RECIPES.forget_results()
            model.step(runner, model.decode_inputs(batch, 0))
    return runner


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/replay/run", description=__doc__)
    parser.add_argument("sources", nargs=2, type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--layers", type=int, default=62)
    parser.add_argument("--experts", type=int, default=32, help="on one rank")
    norms = ("stock", "split", "fused", "replicated", "adaptive")
    parser.add_argument("--qk-norm", choices=norms, default="fused", help="of every variant")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS), help="gains are over the first")
    parser.add_argument("--compare", action="store_true", help="also hold replay's logits to the guarded ones")
    options = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    with scratch_folder("replay") as folder:
        backend.load(options.sources[0])
        model.import_vllm(options.sources[1], folder)
        runner = build(options, folder)
        print(f"{options.layers} layers, {options.experts} experts, q/k norm {options.qk_norm}, timed on a CPU.\n")
        gc.collect()
        gc.freeze()  # As vLLM does after its warm-up.
        with torch.inference_mode():
            time_variants(runner, options.rounds, options.only)
            if options.compare:
                if not (steps := answer(in_a_fork(compare_results, runner))):
                    sys.exit("Replay's logits differ from the guarded ones, or no step was replayed.")
                print(f"The logits of {steps} replayed steps equal the guarded ones bit for bit.")


if __name__ == "__main__":
    main()
