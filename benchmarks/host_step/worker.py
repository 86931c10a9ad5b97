"""What runs in each worker: a device that repeats no work, and the profile of each step."""

import functools
import gc
import signal
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._dynamo.backends import registry

from hpu_tp import bridge
from hpu_tp.emulator import COUNTS

SAMPLE_SECONDS = 0.0005
# A sample belongs to the innermost of these functions.
PHASES = {
    "_execute_model_generic": "the model",
    "_prepare_inputs": "the inputs",
    "_run_sampling": "the sampler",
    "run_sampling": "the sampler",  # hpu_tp's.
}
REST = "the rest of the runner"
_PLUMBING = {"_wrapped_call_impl", "_call_impl", "decorate_context"}


class Step(NamedTuple):
    """A steady one. `phases` and `calls` divide `python_ms`. A wait is a read, or an upload that blocks."""

    python_ms: float
    launches: int
    inputs: int
    lazy_ops: int
    uploads: int
    waits: int
    phases: Counter[str]
    calls: Counter[str]


def idle_the_device() -> None:
    """An HPU graph or a compiled decoder layer computes once. After that it is only counted, and keeps its results."""
    from hpu_tp.emulator import compiling
    from hpu_tp.emulator.device import DEVICE
    from hpu_tp.emulator.graphs import HPUGraph

    backend, replay, finish_op = compiling.hpu_backend, HPUGraph.replayV3, DEVICE.finish_op

    def idle_backend(graph: torch.fx.GraphModule, inputs: Any, **options: Any) -> Callable[..., Any]:
        run = backend(graph, inputs, **options)
        sizes = [at for at, value in enumerate(inputs) if isinstance(value, torch.SymInt)]
        known: dict[tuple[int, ...], tuple[Any, Counter[str]]] = {}

        def idle_layer(*args: Any) -> Any:
            shapes = tuple(args[at] for at in sizes)
            if shapes in known:
                COUNTS.update(known[shapes][1])
            else:
                before = COUNTS.copy()
                known[shapes] = run(*args), COUNTS - before
                COUNTS["first_runs"] += 1
            return known[shapes][0]

        return idle_layer if "mixture_of_experts" in graph.code else run

    def idle_replay(graph: Any, *args: Any) -> None:
        DEVICE.step()
        DEVICE.dry_run = hasattr(graph, "has_run")
        replay(graph, *args)
        DEVICE.dry_run, graph.has_run = False, True

    def idle_count_op() -> None:
        COUNTS["lazy_ops"] += DEVICE.flags.lazy_mode
        finish_op()

    # Importing vllm-gaudi has already made Dynamo look the backend up.
    mock.patch.dict(registry._COMPILER_FNS, hpu_backend=idle_backend).start()
    mock.patch.object(HPUGraph, "replayV3", idle_replay).start()
    mock.patch.object(DEVICE, "finish_op", idle_count_op).start()


def is_lazy(worker: Any) -> bool:
    return bridge.state() is not bridge.State.EAGER


def skip_model(worker: Any, skips: bool) -> None:
    adapter, width = worker.model_runner.model, worker.model_config.get_hidden_size()

    def no_model(input_ids: torch.Tensor, **_: Any) -> torch.Tensor:
        return torch.randn(*input_ids.shape, width, dtype=torch.bfloat16).to(input_ids.device)

    if skips:
        worker.skipping = mock.patch.object(adapter, "forward", no_model)
        worker.skipping.start()
    else:
        worker.skipping.stop()


@dataclass
class _Record:
    counts: Counter[str] = field(default_factory=Counter)
    samples: list[tuple[float, list[CodeType]]] = field(default_factory=list)


class _Profile:
    """Samples this thread's stack while the worker is in a step, and gives each sample the CPU time since the last."""

    def __init__(self, worker: Any, warm_up: int) -> None:
        from hpu_tp.emulator.compiling import hidden_from_dynamo

        self.records: list[_Record] = []
        self._last: float | None = None
        self._worker = worker
        self.warm_up = warm_up
        execute, sample = worker.execute_model, worker.sample_tokens

        def execute_model(scheduled: Any) -> Any:
            if not scheduled.total_num_scheduled_tokens:
                return execute(scheduled)
            self.records.append(_Record())
            return self._run(execute, scheduled)

        worker.execute_model, worker.sample_tokens = execute_model, functools.partial(self._run, sample)
        hidden_from_dynamo(_Profile._sample)
        signal.signal(signal.SIGALRM, self._sample)

    def close(self) -> None:
        del self._worker.execute_model, self._worker.sample_tokens

    def _run(self, method: Callable[[Any], Any], argument: Any) -> Any:
        if len(self.records) <= self.warm_up:
            return method(argument)
        before = _totals()
        self._last = time.thread_time()
        signal.setitimer(signal.ITIMER_REAL, SAMPLE_SECONDS)
        result = method(argument)
        last, self._last = self._last, None
        signal.setitimer(signal.ITIMER_REAL, 0)
        record = self.records[-1]
        record.samples.append((time.thread_time() - last, []))
        record.counts += _totals() - before
        return result

    def _sample(self, _signal: int, frame: FrameType | None) -> None:
        if self._last is not None:
            seconds, codes = time.thread_time() - self._last, []
            while frame is not None:
                codes.append(frame.f_code)
                frame = frame.f_back
            self.records[-1].samples.append((seconds, codes))
            self._last = time.thread_time()
            signal.setitimer(signal.ITIMER_REAL, SAMPLE_SECONDS)


def _totals() -> Counter[str]:
    return COUNTS + Counter(graphs=torch._dynamo.utils.counters["stats"]["unique_graphs"])


def start_profile(worker: Any, warm_up: int) -> None:
    gc.freeze()  # One full collection would swamp so few steps.
    if worker.rank == 0:
        worker.profile_of_steps = _Profile(worker, warm_up)


def stop_profile(worker: Any) -> Step | None:
    """No step counts in which something was captured or compiled."""
    if worker.rank != 0:
        return None
    profile = worker.profile_of_steps
    profile.close()
    made = ("captures", "graphs", "first_runs")
    steady = [record for record in profile.records[profile.warm_up :] if not any(record.counts[key] for key in made)]
    phases: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    for record in steady:
        for seconds, codes in record.samples:
            if not any(map(_stands_for_the_device, codes)):
                names = [code.co_name for code in codes if code.co_name not in _PLUMBING]
                phases[next((PHASES[name] for name in names if name in PHASES), REST)] += seconds * 1e3 / len(steady)
                calls[" > ".join(names[2::-1])] += seconds * 1e3 / len(steady)

    def usual(*keys: str) -> int:
        return statistics.median_low(sum(record.counts[key] for key in keys) for record in steady)

    counts = usual("launches"), usual("inputs"), usual("lazy_ops"), usual("uploads")
    return Step(phases.total(), *counts, usual("blocking_reads", "blocking_uploads"), phases, calls)


def _stands_for_the_device(code: CodeType) -> bool:
    """`wrap_in_hpu_graph` is Python in the bridge too."""
    if code.co_filename.endswith("/hpu_tp/emulator/graphs.py"):
        return code.co_qualname.startswith("HPUGraph")
    return "/hpu_tp/emulator/" in code.co_filename or code.co_name.startswith("idle_")
