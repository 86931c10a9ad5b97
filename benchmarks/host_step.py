"""Profiles the host's part of a whole decode step of vllm-gaudi, on the emulator, in the mode that HPU_TP_MODE names.

    HPU_TP_MODE=auto scripts/emulate-vllm python -m benchmarks.host_step

Compiled graphs and HPU graphs do nothing here, and time inside the emulator is left out. What remains is the Python of
vLLM, vllm-gaudi, Dynamo and hpu_tp. The bridge's own cost for each launch and upload is not in it. Steps take turns
with and without the parts of docs/host-work.md.
"""

import argparse
import contextlib
import functools
import gc
import itertools
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any
from unittest import mock

import torch

from hpu_tp.checks.vllm_engine import Engine, EngineChoice, started
from hpu_tp.emulator import COUNTS, compiling
from hpu_tp.emulator.graphs import HPUGraph, input_hash
from hpu_tp.integrations.vllm.speedups.graph_key import KvWalk
from hpu_tp.replay import replayer_of

BLOCK, HIDDEN = 128, 32
SAMPLE_SECONDS = 0.0005
# A sample belongs to the innermost of these functions.
PHASES = {
    "_execute_model_generic": "the model around its layers",
    "_call_as_step": "the decoder layers",
    "_prepare_inputs": "the inputs",
    "_prepare_sampling": "sampling metadata",
    "prepare_sampling": "sampling metadata",
    "_run_sampling": "the sampler",
    "_flattened": "the key of the HPU graph",
    "input_hash": "the key of the HPU graph",
    "get_user_input_tensor_list": "the key of the HPU graph",
    "execute_model": "the rest of the runner",
    "sample_tokens": "the rest of the runner",
    "schedule": "vLLM's scheduler",
    "update_from_output": "vLLM's scheduler",
}
ENGINE = "the rest of the engine"
TURN = 10
_PLUMBING = {"_wrapped_call_impl", "_call_impl", "decorate_context"}


def idle_backend(graph: torch.fx.GraphModule, _inputs: Any, **_options: Any) -> Callable[..., Any]:
    """Stands in for the device compiler. Its recipes return new tensors of the right shapes."""
    given = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
    symbols = {at: value.node.expr for at, value in enumerate(given) if isinstance(value, torch.SymInt)}
    results = [node.meta["example_value"] for node in graph.graph.output_node().args[0]]

    @functools.cache
    def shapes(*sizes: int) -> list[list[int]]:
        known = dict(zip(symbols.values(), sizes, strict=True))
        return [[n if isinstance(n, int) else int(n.node.expr.subs(known)) for n in r.shape] for r in results]

    def idle_recipe(*args: Any) -> list[torch.Tensor]:
        return [
            (torch.empty if like.is_floating_point() else torch.zeros)(shape, dtype=like.dtype, device=like.device)
            for shape, like in zip(shapes(*(args[at] for at in symbols)), results, strict=True)
        ]

    return idle_recipe


class Profile:
    """Samples this thread's stack, and gives each sample the CPU time since the one before."""

    def __init__(self) -> None:
        self.steps = 0
        self.phases: Counter[str] = Counter()
        self.calls: Counter[str] = Counter()
        self._samples: list[tuple[float, list[CodeType]]] = []
        self._last: float | None = None

    def run(self, step: Callable[[], bool], steps: int) -> None:
        """`step` says whether it was a steady one. No other counts."""
        signal.signal(signal.SIGALRM, self._sample)
        self._last = time.thread_time()
        signal.setitimer(signal.ITIMER_REAL, SAMPLE_SECONDS)
        steady = []
        for _ in range(steps):
            samples = self._samples = []
            if step():
                steady.append(samples)
        self._last = None
        signal.setitimer(signal.ITIMER_REAL, 0)
        self.steps += len(steady)
        for seconds, codes in itertools.chain(*steady):
            if not any(map(_stands_for_the_device, codes)):
                names = [code.co_name for code in codes if code.co_name not in _PLUMBING]
                self.phases[next((PHASES[name] for name in names if name in PHASES), ENGINE)] += seconds
                self.calls[" > ".join(names[2::-1])] += seconds

    @compiling.hidden_from_dynamo
    def _sample(self, _signal: int, frame: FrameType | None) -> None:
        if self._last is not None:
            seconds, codes = time.thread_time() - self._last, []
            while frame is not None:
                codes.append(frame.f_code)
                frame = frame.f_back
            self._samples.append((seconds, codes))
            self._last = time.thread_time()
            signal.setitimer(signal.ITIMER_REAL, SAMPLE_SECONDS)


def _stands_for_the_device(code: CodeType) -> bool:
    """`wrap_in_hpu_graph` is Python in the bridge too."""
    if code.co_filename == input_hash.__code__.co_filename:
        return code.co_qualname.startswith(HPUGraph.__name__)
    return "/hpu_tp/emulator/" in code.co_filename or code.co_name == "idle_recipe"


def write_config(folder: str, layers: int, experts: int) -> None:
    import transformers

    transformers.MiniMaxM2Config(
        architectures=["MiniMaxM2ForCausalLM"],
        **{"vocab_size": 256, "hidden_size": HIDDEN, "intermediate_size": 16, "num_hidden_layers": layers},
        **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "rotary_dim": 16},
        **{"num_local_experts": experts, "num_experts_per_tok": 2, "scoring_func": "sigmoid", "use_routing_bias": True},
        **{"bos_token_id": None, "eos_token_id": None},
    ).save_pretrained(folder)


def _no_model(input_ids: torch.Tensor, **_: Any) -> torch.Tensor:
    return torch.empty(*input_ids.shape, HIDDEN, dtype=torch.bfloat16, device=input_ids.device)


@contextlib.contextmanager
def _without_our_parts(runner: Any) -> Iterator[None]:
    parts = {
        name: vars(runner).pop(name) for name in {"_prepare_sampling", "_create_decode_input_data"} & {*vars(runner)}
    }
    with mock.patch.object(KvWalk, "__call__", lambda _, caches: caches):
        yield
    vars(runner).update(parts)


def profile_decoding(engine: Engine, batch: int, context: int, steps: int) -> list[Profile]:
    for request in range(batch):
        engine.add(str(request), [1 + request % 255] * context, tokens=2 * (batch + steps) + 20)
    (runner,) = engine.on_workers(lambda worker: worker.model_runner)
    adapter = runner.model
    with mock.patch.object(adapter, "forward", _no_model):  # So that only the full batch is compiled or captured.
        while len(engine.step()) < batch:
            pass
    replayer, layers = replayer_of(adapter.model), len(adapter.model.model.layers)

    def step() -> bool:
        """Whether it was replayed. Replay declines a bucket that it first meets while being sampled."""
        captures, calls = COUNTS["captures"], replayer and replayer.replayed_calls
        engine.step()
        return replayer.replayed_calls - calls >= layers if replayer else COUNTS["captures"] == captures

    engine.step()
    if replayer:  # vLLM finishes building its layers in their first call, which on a server is a prompt's.
        replayer.forget()
    for _ in range(10):
        engine.step()
    gc.freeze()  # One full collection would swamp so few steps.
    without, ours = Profile(), Profile()
    for _ in range(steps // TURN):
        ours.run(step, TURN)
        with _without_our_parts(runner):
            without.run(step, TURN)
    with mock.patch.object(adapter, "forward", _no_model):
        while engine.busy:
            engine.step()
    engine.rewind()
    return [without, ours]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=62)
    parser.add_argument("--experts", type=int, default=32, help="on this rank")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--context", type=int, nargs="+", default=[1024, 16384], help="tokens in each prompt")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--calls", type=int, default=0, help="how many of the costliest calls to list")
    options = parser.parse_args()
    length = max(options.context) + 2 * (options.batch + options.steps) + BLOCK
    engine_options = {
        "load-format": "dummy",
        "max-model-len": length,
        "max-num-seqs": options.batch,
        "max-num-batched-tokens": length,
        "num-gpu-blocks-override": options.batch * (length // BLOCK + 2),
    }
    words = (*(f"--{name}={value}" for name, value in engine_options.items()), "--skip-tokenizer-init")
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(mock.patch.object(compiling, "hpu_backend", idle_backend))
        stack.enter_context(mock.patch.object(HPUGraph, "replayV3", lambda *_: None))
        write_config(folder, options.layers, options.experts)
        with mock.patch.object(torch, "zeros", functools.partial(_zeros_or_cache, torch.zeros)):
            engine = stack.enter_context(started(EngineChoice(folder, words)))
        for context in options.context:
            profiles = profile_decoding(engine, options.batch, context, options.steps)
            print(f"\nBatch {options.batch}, context {context}: ms of CPU a step, without and with the parts")
            _print(*profiles, options.calls)


def _print(without: Profile, ours: Profile, calls: int) -> None:
    total = ours.phases.total()
    print(f"{without.steps:7} {ours.steps:7}        steady steps")
    rows = [("the whole step", without.phases.total(), total)]
    rows += [(name, without.phases[name], seconds) for name, seconds in ours.phases.most_common()]
    rows += [(name, without.calls[name], seconds) for name, seconds in ours.calls.most_common(calls)]
    for name, before, after in rows:
        print(f"{before / without.steps * 1e3:7.2f} {after / ours.steps * 1e3:7.2f} {after / total:5.0%}  {name}")


def _zeros_or_cache(zeros: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Nothing reads the KV cache, and an empty tensor takes no memory on the emulator."""
    is_cache = "hpu" in str(kwargs.get("device")) and isinstance(args[0], tuple) and len(args[0]) == 3
    return (torch.empty if is_cache else zeros)(*args, **kwargs)


if __name__ == "__main__":
    main()
