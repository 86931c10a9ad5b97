"""What each rank measures for the developers' figures. hpu_tp's own code is timed by its thread's CPU time."""

import contextlib
import functools
import gc
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil
import torch
import torch.distributed as dist
from msgspec.structs import replace
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.figures.patterns import PATTERNS, Pattern, PatternModel
from hpu_tp import bridge
from hpu_tp.analysis import costs
from hpu_tp.analysis import events as ev
from hpu_tp.checks.bench import rank as product
from hpu_tp.checks.bench.rank import CONTEXT, OPERANDS, Measurement, count_each, decoder, tuned_settings
from hpu_tp.checks.bench.results import Samples
from hpu_tp.checks.bench.timing import MICROSECONDS, MILLISECONDS, Trial, interleaved, timed
from hpu_tp.checks.built_in import AUTO_ADAPTIVE, SAFE_FUSED, STOCK, VARIANTS
from hpu_tp.checks.probe import tools
from hpu_tp.collectives.communicator import Communicator
from hpu_tp.collectives.steps import step
from hpu_tp.collectives.stock import Stock
from hpu_tp.models.minimax_m2 import MiniMaxM2, ModelOptions
from hpu_tp.models.shard import Shard
from hpu_tp.settings import Settings
from hpu_tp.tracing.recorder import Recorder

REORDERING_GATHER = "all_gather, last dim"
"""It needs a copy to put the ranks' parts in order."""
DEPTH_FACTORS = (1, 3, 10)
TOKENS = (1, 4, 16, 64, 256, 1024)
_CALLS = 200
_COLLECTIVES: dict[str, tuple[Any, ...]] = {
    "all_reduce": ("all_reduce_donated",),
    "all_gather": ("all_gather", 0),
    REORDERING_GATHER: ("all_gather", -1),
}


class _Finished(dist.Work):
    def wait(self, timeout: Any = None) -> bool:
        return True


class _EmptyMode(TorchDispatchMode):
    """What torch charges for any hook of the tracer's kind."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op._op(*args, **kwargs or {})


class _IdleGroup(dist.ProcessGroup):
    """Its collectives do nothing, which leaves the time of the Python that calls them."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: object) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._finished = _Finished()

    def allreduce(self, *operands: Any, **options: Any) -> dist.Work:
        return self._finished

    _allgather_base = all_gather_single = allreduce


def calls(asked: Measurement) -> Samples:
    """The operand is one token of MiniMax-M2 for each sequence, and no view. Only a lazy all-gather copies it."""
    dist.Backend.register_backend("idle", _IdleGroup, devices=["cpu"])
    group = dist.new_group(backend="idle")
    comms = {name: VARIANTS[name].collectives(tuned_settings(), group) for name in (STOCK, SAFE_FUSED)}
    x = torch.ones(asked.batch, costs.HIDDEN, dtype=torch.bfloat16).to(asked.device)
    samples = {}
    with torch.inference_mode():
        for row, (collective, *arguments) in _COLLECTIVES.items():
            actions = {
                name: functools.partial(getattr(comm, collective), x, *arguments) for name, comm in comms.items()
            }
            trials = {name: timed(call, MICROSECONDS, _CALLS, time.thread_time) for name, call in actions.items()}
            samples[row] = interleaved(trials, asked.rounds)
    return samples


@torch.inference_mode()
def tracing(asked: Measurement) -> Samples:
    """With FP8-style operands every collective is isolated, traced or not, so both captures hold the same ops."""
    shard = asked.shard()
    comm, inputs = VARIANTS[AUTO_ADAPTIVE].collectives(tuned_settings()), _inputs(asked, shard)

    def model() -> MiniMaxM2:
        return MiniMaxM2(shard, comm, _options(asked, AUTO_ADAPTIVE, fp8_operands=True))

    def capture(context: Any) -> float:
        graphed, clock = bridge.wrap_in_hpu_graph(model(), disable_tensor_cache=True), {}
        with bridge.intercept_graphs(lambda action, _: clock.update({action: time.thread_time()})), context():
            graphed(*inputs)
        return (clock["capture_end"] - clock["capture_begin"]) * MICROSECONDS / ops

    ops = _count_ops(functools.partial(model(), *inputs))
    contexts = {"not traced": contextlib.nullcontext, "an empty hook": _EmptyMode, "traced": step}
    trials = {name: functools.partial(capture, context) for name, context in contexts.items()}
    return {f"{ops} ops": interleaved(trials, asked.rounds)}


@torch.inference_mode()
def emulator(asked: Measurement) -> Samples:
    """One rank, so no collectives, and no HPU graph, so that each op is both recorded and run."""

    def forward(on: Measurement) -> Callable[[], Tensor]:
        shard = on.shard()
        model, inputs = MiniMaxM2(shard, Stock(), _options(on, STOCK)), _inputs(on, shard)
        return lambda: model(*inputs).cpu()

    steps = {"eager CPU": forward(replace(asked, backend="gloo")), "emulator": forward(asked)}
    ops = _count_ops(steps["emulator"])
    trials = {name: timed(action, MICROSECONDS / ops, clock=time.thread_time) for name, action in steps.items()}
    return {f"{ops} ops": interleaved(trials, asked.rounds)}


def _options(asked: Measurement, variant: str, **others: Any) -> ModelOptions:
    return VARIANTS[variant].options(tuned_settings(), max_batch=asked.batch, max_length=CONTEXT, **others)


def _inputs(asked: Measurement, shard: Shard) -> list[Tensor]:
    rows = torch.arange(asked.batch)
    return [x.to(shard.device) for x in (rows.view(-1, 1) % shard.config.vocab_size, rows * 0, rows, rows)]


def _count_ops(action: Callable[[], object]) -> int:
    """Those that reach the device: computations, views and allocations."""
    events: list[ev.Event] = []
    with contextlib.closing(Recorder(events.append, locate=lambda: 0)):
        action()
    return sum(isinstance(event, ev.Compute | ev.View | ev.Allocate) for event in events)


def patterns(asked: Measurement) -> Samples:
    return {
        f"{model}, {operands}": count_each(asked, functools.partial(pattern_decoder, asked, pattern, views))
        for model, pattern in PATTERNS.items()
        for operands, views in OPERANDS.items()
    }


def pattern_decoder(asked: Measurement, pattern: Pattern, fp8_operands: bool, variant: str) -> Callable[[], Tensor]:
    shortened = pattern._replace(layers=min(pattern.layers, asked.model.layers))
    model = PatternModel(shortened, VARIANTS[variant].collectives(tuned_settings()), fp8_operands, "hpu")
    bridge.wrap_in_hpu_graph(model, disable_tensor_cache=True)
    tokens = torch.arange(asked.batch).view(-1, 1) * 67

    @torch.inference_mode()
    def decode() -> Tensor:
        with step():
            return model.logits(model(tokens.to("hpu"))).cpu()

    return decode


def depth(asked: Measurement) -> Samples:
    """The host's costs in mode `auto`, for each layer, at several depths."""

    def shard_of(layers: int) -> Shard:
        return replace(asked, model=replace(asked.model, layers=layers)).shard()

    decoders: dict[int, tuple[Shard, Callable[[], Tensor]]] = {}
    decoder(asked, shard_of(2), AUTO_ADAPTIVE)()  # Imports.
    samples: Samples = {}
    for layers in (asked.model.layers * factor for factor in DEPTH_FACTORS):
        before = _resident_bytes()  # All depths stay alive, or a deeper one would reuse the memory of the last.
        shard = shard_of(layers)
        decode = decoder(asked, shard, AUTO_ADAPTIVE)
        decode()
        decoders[layers] = shard, decode
        samples[f"{layers} layers"] = {"memory, KiB": [(_resident_bytes() - before) / 1024 / layers]}

    def first_step(shard: Shard) -> Trial:
        return _cpu_time_per_layer(lambda: decoder(asked, shard, AUTO_ADAPTIVE)(), shard)

    stages = {
        "first step, ms": {f"{layers} layers": first_step(shard) for layers, (shard, _) in decoders.items()},
        "replay, ms": {f"{n} layers": _cpu_time_per_layer(decode, shard) for n, (shard, decode) in decoders.items()},
    }
    for stage, trials in stages.items():
        for row, taken in interleaved(trials, asked.rounds, warm_ups=0).items():
            samples[row][stage] = taken
    return samples


def _cpu_time_per_layer(action: Callable[[], object], shard: Shard) -> Trial:
    return timed(action, MILLISECONDS / len(shard.layers), clock=time.thread_time)


def _resident_bytes() -> int:
    gc.collect()
    return psutil.Process().memory_info().rss


@torch.inference_mode()
def isolation(asked: Measurement) -> Samples:
    """The difference between two launches, one with the isolating op and one without."""
    isolated = Communicator(settings=Settings()).operands.isolated
    samples: Samples = {}
    for tokens in TOKENS:
        x = torch.rand(tokens, costs.HIDDEN).to(torch.bfloat16).to("hpu")
        trials = {"with": _launch(lambda x: isolated(x + x), x), "without": _launch(lambda x: x + x, x)}
        taken = interleaved(trials, asked.rounds)
        samples[str(tokens)] = {"isolate": differences(taken["with"], taken["without"])}
    return samples


def differences(larger: Sequence[float], smaller: Sequence[float]) -> list[float]:
    return [more - less for more, less in zip(larger, smaller, strict=True)]


def _launch(operation: Callable[[Tensor], Tensor], x: Tensor) -> Trial:
    """As a replayed graph, so that the time to record the ops does not count."""
    graphed = tools.graphed(functools.partial(operation, x))

    def replay() -> None:
        graphed()
        bridge.synchronize()

    return timed(replay, MICROSECONDS)


def steps_with_batch_threads(asked: Measurement) -> Samples:
    """gloo's threads then never preempt a thread whose lock they would spin on."""
    main = os.getpid()
    for thread in psutil.Process().threads():
        if thread.id != main:
            os.sched_setscheduler(thread.id, os.SCHED_BATCH, os.sched_param(0))
    return product.steps(asked)
