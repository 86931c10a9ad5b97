"""The bridge's events, and the metrics that count them."""

import atexit
import collections
import contextlib
import enum
import functools
import itertools
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, TextIO

from hpu_tp.emulator import COUNTS
from hpu_tp.emulator.flags import switch
from hpu_tp.errors import InputError

Callback = Callable[[float, list[tuple[str, Any]]], None]


class EventId(enum.Enum):
    GRAPH_COMPILATION = enum.auto()
    CPU_FALLBACK = enum.auto()
    CACHE_HIT = enum.auto()
    CACHE_MISS = enum.auto()
    MEMORY_DEFRAGMENTATION = enum.auto()
    MARK_STEP = enum.auto()


class EventDispatcher:
    def __init__(self) -> None:
        self._subscribers: dict[int, tuple[EventId, Callback]] = {}
        self._handles = itertools.count(1)

    @staticmethod
    def instance() -> "EventDispatcher":
        return DISPATCHER

    def subscribe(self, event: EventId, callback: Callback) -> int:
        handle = next(self._handles)
        self._subscribers[handle] = event, callback
        return handle

    def unsubscribe(self, handle: int) -> None:
        del self._subscribers[handle]

    def publish(self, event: EventId, params: list[tuple[str, Any]]) -> None:
        for wanted, callback in list(self._subscribers.values()):
            if wanted is event:
                callback(time.time(), params)


DISPATCHER = EventDispatcher()
_EVENTS = {
    "graph_compilation": [EventId.GRAPH_COMPILATION],
    "cpu_fallback": [EventId.CPU_FALLBACK],
    "memory_defragmentation": [EventId.MEMORY_DEFRAGMENTATION],
    "recipe_cache": [EventId.CACHE_HIT, EventId.CACHE_MISS],
}
COMPILE_MICROSECONDS = 1
"""Nominal: no time that the emulator could measure would say anything about a Gaudi."""
_global_metrics: dict[str, "Metric"] = {}


class MetricNotFound(Exception):
    pass


class Metric:
    def __init__(self, name: str) -> None:
        self._name = name
        self._handles: list[int] = []
        self._counts: dict[EventId, collections.Counter[Any]] = {
            event: collections.Counter() for event in _EVENTS[name]
        }
        self.start()

    def name(self) -> str:
        return self._name

    def start(self) -> None:
        if not self._handles:
            self._handles = [self._subscribe(event) for event in self._counts]

    def _subscribe(self, event: EventId) -> int:
        def count(timestamp: float, params: list[tuple[str, Any]]) -> None:
            self._counts[event][params[0][1]] += 1  # The recipe, or the operator that fell back.

        return DISPATCHER.subscribe(event, count)

    def stop(self) -> None:
        while self._handles:
            DISPATCHER.unsubscribe(self._handles.pop())

    def reset(self) -> None:
        for counts in self._counts.values():
            counts.clear()

    def stats(self) -> list[tuple[str, Any]]:
        counts, *others = self._counts.values()
        total = counts.total()
        stats: dict[str, Any] = {"TotalNumber": total}
        if self._name == "recipe_cache":
            (misses,) = others
            stats = {"TotalHit": total, "RecipeHit": {**counts}, "TotalMiss": misses.total(), "RecipeMiss": {**misses}}
        elif self._name == "cpu_fallback":
            stats["FallbackOps"] = {**counts}
        elif self._name == "memory_defragmentation":
            stats.update(TotalSuccessful=0, AvgTime=0, MaxTime=0)
        else:
            stats.update(TotalTime=total * COMPILE_MICROSECONDS, AvgTime=COMPILE_MICROSECONDS if total else 0)
            if switch(os.environ, "PT_HPU_METRICS_GC_DETAILS", False):
                stats["recipe"] = [(recipe, COMPILE_MICROSECONDS) for recipe in counts]
        return list(stats.items())


class _MetricFile:
    """Created at the first write. As in the bridge, its name gains the rank, and a number if it is taken."""

    def __init__(self, name: str, format: str) -> None:
        if format not in ("json", "text"):
            raise InputError(f"metrics cannot be written as {format!r}: use json or text")
        self._path, self._is_json = Path(name), format == "json"
        self._stream: TextIO | None = None

    def _create(self) -> TextIO:
        path = self._path
        if "RANK" in os.environ:
            path = path.with_stem(f"{path.stem}-rank{os.environ['RANK']}")
        path.parent.mkdir(parents=True, exist_ok=True)
        suffixes = itertools.chain([""], map(".{}".format, itertools.count(1)))
        while True:
            with contextlib.suppress(FileExistsError):
                return Path(f"{path}{next(suffixes)}").open("x")

    def write(self, trigger: str, metrics: Iterable[Metric], *event: Any) -> None:
        stream = self._stream = self._stream or self._create()
        for metric in metrics:
            name, now, stats = metric.name(), datetime.now().isoformat(), dict(metric.stats())
            if self._is_json:
                record = {"metric_name": name, "triggered_by": trigger, "generated_on": now, "statistics": stats}
                stream.write((",\n" if stream.tell() else "[") + json.dumps(record))
            else:
                lines = "".join(f"\t{key}: {value}\n" for key, value in stats.items())
                stream.write(f"Metric name: {name}\nTriggered by: {trigger}\nGenerated on: {now}\n")
                stream.write(f"Statistics:\n{lines}\n")
        stream.flush()

    def close(self) -> None:
        if self._stream is not None:
            with self._stream as stream:
                stream.write("]\n" if self._is_json else "")


def start_global_metrics(with_recipe_cache: bool) -> None:
    _global_metrics.update({name: Metric(name) for name in _EVENTS if name != "recipe_cache" or with_recipe_cache})
    if not (name := os.environ.get("PT_HPU_METRICS_FILE")):
        return
    file, everything = _MetricFile(name, os.environ.get("PT_HPU_METRICS_FILE_FORMAT", "json")), _global_metrics.values()
    atexit.register(file.close)
    for trigger in os.environ.get("PT_HPU_METRICS_DUMP_TRIGGERS", "process_exit").split(","):
        if trigger == "process_exit":  # A process that never used the device writes nothing.
            atexit.register(lambda: file.write("process_exit", everything) if COUNTS["launches"] else None)
        elif trigger == "mark_step":
            DISPATCHER.subscribe(EventId.MARK_STEP, functools.partial(file.write, trigger, everything))
        elif trigger == "metric_change":
            for metric in everything:
                for event in _EVENTS[metric.name()]:
                    DISPATCHER.subscribe(event, functools.partial(file.write, trigger, [metric]))
        else:
            raise InputError(
                f"PT_HPU_METRICS_DUMP_TRIGGERS has no trigger {trigger!r}: use process_exit, mark_step or metric_change"
            )


def metrics_dump(file_name: str, format: str = "json") -> None:
    with contextlib.closing(_MetricFile(file_name, format)) as file:
        file.write("user", _global_metrics.values())


def metric_global(name: str) -> Metric | None:
    return _global_metrics.get(name)


@contextlib.contextmanager
def metric_localcontext(name: str) -> Iterator[Metric]:
    if name not in _global_metrics:
        raise MetricNotFound(f"there is no metric {name!r}: the emulator has {', '.join(_global_metrics)}")
    metric = Metric(name)
    try:
        yield metric
    finally:
        metric.stop()
