"""The bridge's metrics, fed by its events."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

from hpu_tp.emulator.device import DEVICE
from hpu_tp.emulator.events import EventDispatcher, EventId
from hpu_tp.emulator.unsupported import NotEmulatedError

_EVENTS = {
    "graph_compilation": [EventId.GRAPH_COMPILATION],
    "cpu_fallback": [EventId.CPU_FALLBACK],
    "recipe_cache": [EventId.CACHE_HIT, EventId.CACHE_MISS],
}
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
            self._counts[event][dict(params).get("recipe_id")] += 1

        return EventDispatcher.instance().subscribe(event, count)

    def stop(self) -> None:
        while self._handles:
            EventDispatcher.instance().unsubscribe(self._handles.pop())

    def reset(self) -> None:
        for counts in self._counts.values():
            counts.clear()

    def stats(self) -> list[tuple[str, Any]]:
        """Times are zero: none that the emulator could measure would say anything about a Gaudi."""
        if self._name == "recipe_cache":
            hits, misses = self._counts.values()
            return [
                ("TotalHit", hits.total()),
                ("RecipeHit", dict(hits)),
                ("TotalMiss", misses.total()),
                ("RecipeMiss", dict(misses)),
            ]
        (counts,) = self._counts.values()
        if self._name == "cpu_fallback":
            return [("TotalNumber", counts.total()), ("FallbackOps", {})]
        return [("TotalNumber", counts.total()), ("TotalTime", 0), ("AvgTime", 0)]


def start_global_metrics() -> None:
    for name in _EVENTS:
        if name != "recipe_cache" or DEVICE.flags.cache_metrics:
            _global_metrics[name] = Metric(name)


def metric_global(name: str) -> Metric | None:
    if name == "memory_defragmentation":
        raise NotEmulatedError(f"the metric {name!r}")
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
