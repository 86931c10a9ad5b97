"""Times the decode steps of real vLLM on two gloo ranks, with the plugin off and on.

    scripts/setup-vllm && .venv-vllm/bin/python -m benchmarks.vllm_decode --markdown docs/performance.md

The engine is vLLM's own, on the tests' CPU platform. A plugin cannot be switched in a running engine, so the variants
take turns engine by engine.
"""

import argparse
import functools
import itertools
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from hpu_tp.checks.bench.results import Figure, Report, Spread, Table, Target, describe_machine, ratios
from hpu_tp.checks.bench.timing import MILLISECONDS, interleaved
from hpu_tp.checks.reference import NARROW
from hpu_tp.cli.bench import save
from hpu_tp.reports.bench import render
from tests.integrations.vllm import processes

OFF, ADAPTIVE = "plugin off", "hpu_tp safe, adaptive"
VARIANTS = {OFF: {}, ADAPTIVE: {"HPU_TP_MODE": "safe", "HPU_TP_QK_NORM": "adaptive"}}
PROMPTS = [[5, 17, 200, 31], [42, 7, 130, 250]]
WARM_UP_STEPS, STEPS = 4, 20


def write_checkpoint(folder: str, layers: int) -> None:
    """The demo's narrow MiniMax-M2, with the fields that vLLM reads."""
    import transformers

    fields = {**NARROW, "num_hidden_layers": layers}
    extra = {"scoring_func": "sigmoid", "use_routing_bias": True, "bos_token_id": None, "eos_token_id": None}
    torch.manual_seed(0)
    transformers.MiniMaxM2ForCausalLM(transformers.MiniMaxM2Config(**fields, **extra)).save_pretrained(folder)


def decode(llm: Any) -> tuple[float, int, list[list[int]]]:
    """The median time of a step, its collectives, and the tokens."""
    from vllm import SamplingParams

    def sampling(tokens: int) -> SamplingParams:
        return SamplingParams(temperature=0, max_tokens=tokens, detokenize=False, ignore_eos=True)

    prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    llm.collective_rpc("count_collectives")
    answers = llm.generate(prompts, sampling(WARM_UP_STEPS), use_tqdm=False)
    collectives = llm.collective_rpc("counted_collectives")[0][-1]

    engine, ends = llm.llm_engine, []
    for index, prompt in enumerate(prompts):
        engine.add_request(f"timed {index}", prompt, sampling(STEPS + 1))
    while engine.has_unfinished_requests():
        if engine.step():
            ends.append(time.perf_counter())
    step = statistics.median(later - earlier for earlier, later in itertools.pairwise(ends))
    return step * MILLISECONDS, collectives, [list(answer.outputs[0].token_ids) for answer in answers]


def measure(layers: int, rounds: int) -> Figure:
    from tests.integrations.vllm import engines

    engines.preload()
    collectives, tokens = {}, {}

    def trial(folder: str, name: str) -> float:
        print(f"Starting an engine: {name}", flush=True)
        result, _log = engines.with_engine(decode, folder, 2, VARIANTS[name], skip_tokenizer_init=True)
        step, collectives[name], tokens[name] = result
        return step

    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(folder, layers)
        times = interleaved({name: functools.partial(trial, folder, name) for name in VARIANTS}, rounds, warm_ups=0)
    if tokens[OFF] != tokens[ADAPTIVE]:
        raise SystemExit(f"the variants' tokens differ, so their times mean nothing: {tokens}")
    rows = {name: {"step, ms": Spread.of(times[name]), "collectives": Spread.of([collectives[name]])} for name in times}
    title = f"A decode step of real vLLM on 2 gloo ranks: narrow MiniMax-M2, {layers} layers, batch {len(PROMPTS)}"
    gains = ratios(times[OFF], times[ADAPTIVE])
    target = Target.at_least(1.15, "vLLM step: the time with the plugin off over adaptive's", "timed-on-CPU", gains)
    return Figure([Table(title, "timed-on-CPU", rows)], [target])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=NARROW["num_hidden_layers"])
    parser.add_argument("--rounds", type=int, default=3, help="engines of each variant")
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--markdown", type=Path, help="refresh the tables in this page")
    arguments = parser.parse_args()
    if min(arguments.layers, arguments.rounds) < 1:
        parser.error("--layers and --rounds must be at least 1")
    processes.prepare_environment()
    torch.set_num_threads(1)
    report = Report(describe_machine(), {"vllm": measure(arguments.layers, arguments.rounds)})
    Console().print(render(report))
    save(report, json=arguments.json, markdown=arguments.markdown)


if __name__ == "__main__":
    main()
