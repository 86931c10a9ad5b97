"""Counts and times the host's part of whole steps of vllm-gaudi on the emulator, and estimates it on a Gaudi 2.

The model is a narrow block-FP8 MiniMax-M2 on two ranks, and requests sample as its checkpoint asks. `stock` has no
plugin, and `auto` takes the experts stacked, which on a Gaudi a trial decides. The figures are the first worker's.
Python is CPU time outside the emulator. It leaves out Intel's compile backend, which benchmarks/replay times.
"""

import argparse
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.host_step import inside
from benchmarks.host_step.worker import Step
from hpu_tp.launch.scratch import scratch_folder
from tools.runner import inside as engine
from tools.runner.engines import Rig

MODES = {"stock": {}, "safe": {"HPU_TP_MODE": "safe"}, "auto": {"HPU_TP_MODE": "auto", "HPU_TP_EXPERTS": "stacked"}}
RANKS = 2
WIDTH = 32  # The host's time does not depend on it.
BLOCK = 128
CHUNK = 1024


class UnitCosts(NamedTuple):
    """Microseconds of a Gaudi 2's host, from its owners' reports. A wait costs the device's time, which is left out."""

    launch: float
    input: float
    lazy_op: float = 16
    upload: float = 17

    def estimate_ms(self, step: Step) -> float:
        launching = step.launches * self.launch + step.inputs * self.input
        return step.python_ms + (launching + step.lazy_ops * self.lazy_op + step.uploads * self.upload) / 1e3


LOWEST, USUAL, HIGHEST = UnitCosts(74, 0.2), UnitCosts(100, 0.25), UnitCosts(155, 0.25)


def write_config(folder: Path, layers: int, experts: int, length: int) -> None:
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [WIDTH, WIDTH]}
    config = {
        "architectures": ["MiniMaxM2ForCausalLM"],
        "model_type": "minimax_m2",
        "vocab_size": inside.VOCABULARY,
        "hidden_size": 4 * WIDTH,  # So that the q/k factor has as many pieces as at the real size.
        "intermediate_size": WIDTH * RANKS,
        "num_hidden_layers": layers,
        "num_attention_heads": 2 * RANKS,
        "num_key_value_heads": RANKS,
        "head_dim": WIDTH,
        "rotary_dim": WIDTH // 2,
        "max_position_embeddings": length,
        "num_local_experts": experts,
        "num_experts_per_tok": 8,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "bos_token_id": None,
        "eos_token_id": None,
        "quantization_config": fp8,
    }
    (folder / "config.json").write_text(json.dumps(config))


def measure(
    rig: Rig, folder: Path, options: argparse.Namespace, lazy: bool, experts: int, mode: str
) -> Iterator[tuple[str, Step]]:
    length = options.context + CHUNK
    write_config(folder, options.layers, experts, length)
    arguments = {
        "tensor_parallel_size": RANKS,
        "dtype": "bfloat16",
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": True,
        "max_model_len": length,
        "max_num_seqs": max(options.batch),
        "max_num_batched_tokens": CHUNK,
        "num_gpu_blocks_override": length // BLOCK + 2 * max(options.batch),
    }
    fork = rig.template(lazy).fork(MODES[mode])
    try:
        fork.call(inside.prepare)
        fork.call(engine.start_llm, str(folder), arguments)
        for batch in options.batch:
            yield f"decode {batch}", fork.call(engine.with_llm, inside.decode, batch, options.context)
        yield "cached prompt", fork.call(engine.with_llm, inside.cached_prompt, options.context)
    finally:
        fork.close()


def print_row(label: str, step: Step, calls: int) -> None:
    lowest, usual, highest = (costs.estimate_ms(step) for costs in (LOWEST, USUAL, HIGHEST))
    counts = " | ".join(f"{count:,}" for count in (step.launches, step.inputs, step.lazy_ops, step.uploads, step.waits))
    print(f"| {label} | {step.python_ms:.1f} | {counts} | {usual:.0f} ({lowest:.0f} to {highest:.0f}) |", flush=True)
    if calls:
        for name, ms in [*step.phases.most_common(), *step.calls.most_common(calls)]:
            print(f"    {ms:7.2f} ms {ms / usual:4.0%}  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="benchmarks/host_step/run", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--layers", type=int, default=62)
    add("--experts", type=int, nargs="+", default=[64, 256], help="on each rank")
    add("--batch", type=int, nargs="+", default=[1, 32], help="of the decode steps")
    add("--context", type=int, default=2048, help="cached tokens before each request's own")
    add("--bridge", nargs="+", choices=["lazy", "compile"], default=["lazy", "compile"])
    add("--mode", nargs="+", choices=MODES, default=list(MODES))
    add("--calls", type=int, default=0, help="list the phases and so many calls, with their share of the estimate")
    options = parser.parse_args()
    columns = ["Bridge", "Experts", "Mode", "Step", "Python ms", "Launches", "Inputs", "Lazy ops", "Uploads", "Waits"]
    print(f"| {' | '.join(columns)} | Estimated host ms |\n|{'---|' * (len(columns) + 1)}")
    with scratch_folder("host-step") as folder:
        rig = Rig(folder, {})
        try:
            for bridge, experts, mode in itertools.product(options.bridge, options.experts, options.mode):
                for name, step in measure(rig, folder, options, bridge == "lazy", experts, mode):
                    print_row(f"{bridge} | {experts} | {mode} | {name}", step, options.calls)
        finally:
            rig.close()


if __name__ == "__main__":
    main()
