"""The hpu_tp_* series in vLLM's /metrics.

The server's first process makes a table in shared memory, with a row of numbers for each worker on its host. A worker
rewrites its row after each step, and a scrape reads the rows. So neither ever waits for the other.
"""

import functools
import mmap
import os
import sys
import uuid
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

from torch._dynamo.utils import counters as dynamo_counters

from hpu_tp import bridge
from hpu_tp.hooks import when_imported
from hpu_tp.integrations.vllm.hook_points import find, replace_everywhere, surround
from hpu_tp.integrations.vllm.status import Status
from hpu_tp.settings import Mode

_TABLE_VARIABLE = "_HPU_TP_METRICS"
_REGISTRIES = "vllm.v1.metrics.prometheus"
_MOST_RANKS = 256
_MODES: tuple[Mode, ...] = get_args(Mode)
_COUNTERS = {
    "steps": "Steps of the engine that ran the model.",
    "replayed_steps": "Forward passes whose layers were replayed.",
    "guarded_steps": "Forward passes that replay left to torch's guards, prompts included.",
    "replay_fallbacks": "Forward passes that replay began and left to torch's guards.",
    "failed_audits": "Audits of replay that found a change which it had missed.",
    "fallbacks": "Plans that did not fit, and parts that turned themselves off while serving.",
    "captures_after_warmup": "HPU graphs captured since warm-up.",
    "compilations_after_warmup": "Graphs that torch.compile has compiled since warm-up.",
}


class MetricsTable:
    """A row is all zeros until its worker has loaded the model."""

    def __init__(self, part_names: Sequence[str]) -> None:
        self._part_names = part_names
        self._columns = ["is_up", "mode", "has_plan", "plan_holds", *_COUNTERS, *(f"{name} on" for name in part_names)]
        self._cells = memoryview(_shared_memory(8 * _MOST_RANKS * len(self._columns))).cast("q")

    def offer_to_scrapes(self) -> None:
        when_imported(_REGISTRIES, self._join_registries)

    def _join_registries(self) -> None:
        """With several API servers, vLLM makes a new registry at each call."""
        stock = sys.modules[_REGISTRIES].get_prometheus_registry

        @functools.wraps(stock)
        @functools.cache
        def registry_with_ours() -> Any:
            registry = stock()
            registry.register(self)
            return registry

        replace_everywhere("get_prometheus_registry", stock, registry_with_ours)

    def follow(self, runner: Any, status: Status) -> None:
        """In a worker, whose model has been loaded."""
        parallel = runner.vllm_config.parallel_config
        replica = getattr(parallel, "data_parallel_index", parallel.data_parallel_rank)
        rank = replica * parallel.world_size + find("vllm.distributed", "get_world_group")().rank % parallel.world_size
        if rank < _MOST_RANKS:
            _Worker(self._row(rank), status).follow(runner)

    def _row(self, rank: int) -> memoryview:
        width = len(self._columns)
        return self._cells[rank * width : (rank + 1) * width]

    def collect(self) -> Iterator[Any]:
        """Called by prometheus_client, which comes with vLLM."""
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        modes = GaugeMetricFamily("hpu_tp_mode", "1 for the mode in force.", labels=["rank", "mode"])
        plans = GaugeMetricFamily("hpu_tp_plan_holds", "Whether the plan fits, if there is one.", labels=["rank"])
        parts = GaugeMetricFamily("hpu_tp_part_on", "Whether this part of the plugin is on.", labels=["rank", "part"])
        totals = {
            name: CounterMetricFamily(f"hpu_tp_{name}", text, labels=["rank"]) for name, text in _COUNTERS.items()
        }
        for rank in range(_MOST_RANKS):
            row = dict(zip(self._columns, self._row(rank), strict=True))
            if not row["is_up"]:
                continue
            for mode in _MODES:
                modes.add_metric([str(rank), mode], mode == _MODES[row["mode"]])
            if row["has_plan"]:
                plans.add_metric([str(rank)], row["plan_holds"])
            for name in self._part_names:
                parts.add_metric([str(rank), name], row[f"{name} on"])
            for name, total in totals.items():
                total.add_metric([str(rank)], row[name])
        yield from (modes, plans, parts, *totals.values())


class _Worker:
    def __init__(self, row: memoryview, status: Status) -> None:
        self._row = row
        self._status = status
        self._start_counting()

    def follow(self, runner: Any) -> None:
        bridge.protect_captures(self._note_graph)
        surround(runner, "warmup_model", after=self._start_counting)
        surround(runner, "sample_tokens", after=self._note_step)

    def _start_counting(self) -> None:
        self._steps = 0
        self._captures = 0
        self._compiled_in_warm_up = dynamo_counters["stats"]["unique_graphs"]
        self._counted_in_warm_up = self._status.counts()
        self._write()

    def _note_graph(self, action: str, graph: object) -> None:
        if action == "capture_begin":
            self._captures += 1

    def _note_step(self) -> None:
        self._steps += 1
        self._write()

    def _write(self) -> None:
        status = self._status
        counts = {name: count - self._counted_in_warm_up[name] for name, count in status.counts().items()}
        counts["steps"] = self._steps
        counts["fallbacks"] = status.fallbacks()
        counts["captures_after_warmup"] = self._captures
        counts["compilations_after_warmup"] = dynamo_counters["stats"]["unique_graphs"] - self._compiled_in_warm_up
        mode = status.mode()
        numbers = [True, _MODES.index(mode), bool(status.settings.plan), mode == "auto"]
        numbers += [counts.get(name, 0) for name in _COUNTERS]
        numbers += [status.why_off(name) is None for name in status.names]
        self._row[:] = array("q", numbers)


def _shared_memory(size: int) -> mmap.mmap:
    """That of the nearest ancestor which has one, or else a new one. It has no file that a kill could leave behind."""
    path, _, name = os.environ.get(_TABLE_VARIABLE, "").partition(" ")
    # On another host, or after that process has ended, the path may lead to somebody else's file.
    if name and name in os.path.realpath(path):
        with Path(path).open("r+b") as file:
            return mmap.mmap(file.fileno(), size)
    name = f"hpu_tp-{uuid.uuid4().hex}"
    descriptor = os.memfd_create(name)
    os.ftruncate(descriptor, size)
    os.environ[_TABLE_VARIABLE] = f"/proc/{os.getpid()}/fd/{descriptor} {name}"
    return mmap.mmap(descriptor, size)
