"""Times hpu_tp's own code, by the CPU time of the thread that runs it."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from hpu_tp import bridge
from hpu_tp.analysis import costs
from hpu_tp.analysis import events as ev
from hpu_tp.checks.bench.job import AUTO, REORDERING_GATHER, SAFE, STOCK, VARIANTS, Job, Samples
from hpu_tp.checks.bench.timing import MICROSECONDS, interleaved, timed
from hpu_tp.checks.bench.workloads import collectives_for, device_of, load_shard, options_for
from hpu_tp.collectives.steps import step
from hpu_tp.collectives.stock import Stock
from hpu_tp.models.minimax_m2 import MiniMaxM2
from hpu_tp.models.shard import Shard
from hpu_tp.tracing.recorder import Recorder

_CALLS = 200
_COLLECTIVES: dict[str, tuple[Any, ...]] = {
    "all_reduce": ("all_reduce",),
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


def calls(job: Job) -> Samples:
    """The operand is one token of MiniMax-M2 for each sequence, and no view, so that nothing is copied."""
    dist.Backend.register_backend("idle", _IdleGroup, devices=["cpu"])
    group = dist.new_group(backend="idle")
    comms = {name: collectives_for(VARIANTS[name], group) for name in (STOCK, SAFE)}
    x = torch.ones(job.batch, costs.HIDDEN, dtype=torch.bfloat16).to(device_of(job))
    samples = {}
    with torch.inference_mode():
        for row, (collective, *arguments) in _COLLECTIVES.items():
            actions = {
                name: functools.partial(getattr(comm, collective), x, *arguments) for name, comm in comms.items()
            }
            trials = {name: timed(call, MICROSECONDS, _CALLS, time.thread_time) for name, call in actions.items()}
            samples[row] = interleaved(trials, job.rounds)
    return samples


@torch.inference_mode()
def tracing(job: Job) -> Samples:
    """With FP8-style operands every collective is isolated, traced or not, so both captures hold the same ops."""
    shard = load_shard(job, dist.get_rank(), dist.get_world_size())
    comm, inputs = collectives_for(VARIANTS[AUTO]), _inputs(job, shard)

    def model() -> MiniMaxM2:
        return MiniMaxM2(shard, comm, options_for(job, VARIANTS[AUTO], fp8_operands=True))

    def capture(context: Any) -> float:
        graphed, clock = bridge.wrap_in_hpu_graph(model(), disable_tensor_cache=True), {}
        with bridge.intercept_graphs(lambda action, _: clock.update({action: time.thread_time()})), context():
            graphed(*inputs)
        return (clock["capture_end"] - clock["capture_begin"]) * MICROSECONDS / ops

    ops = _count_ops(functools.partial(model(), *inputs))
    contexts = {"not traced": contextlib.nullcontext, "an empty hook": _EmptyMode, "traced": step}
    trials = {name: functools.partial(capture, context) for name, context in contexts.items()}
    return {f"{ops} ops": interleaved(trials, job.rounds)}


@torch.inference_mode()
def emulator(job: Job) -> Samples:
    """One rank, so no collectives, and no HPU graph, so that each op is both recorded and run."""

    def forward(on: Job) -> Callable[[], Tensor]:
        shard = load_shard(on, 0, 1)
        model, inputs = MiniMaxM2(shard, Stock(), options_for(on, VARIANTS[STOCK])), _inputs(on, shard)
        return lambda: model(*inputs).cpu()

    steps = {"eager CPU": forward(msgspec.structs.replace(job, backend="gloo")), "emulator": forward(job)}
    ops = _count_ops(steps["emulator"])
    trials = {name: timed(action, MICROSECONDS / ops, clock=time.thread_time) for name, action in steps.items()}
    return {f"{ops} ops": interleaved(trials, job.rounds)}


def _inputs(job: Job, shard: Shard) -> list[Tensor]:
    rows = torch.arange(job.batch)
    return [x.to(shard.device) for x in (rows.view(-1, 1) % shard.config.vocab_size, rows * 0, rows, rows)]


def _count_ops(action: Callable[[], object]) -> int:
    """Those that reach the device: computations, views and allocations."""
    events: list[ev.Event] = []
    with contextlib.closing(Recorder(events.append, locate=lambda: 0)):
        action()
    return sum(isinstance(event, ev.Compute | ev.View | ev.Allocate) for event in events)
