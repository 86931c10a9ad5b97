"""The bridge's two metrics that count launches and compilations."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from hpu_tp.emulator.device import DEVICE
from hpu_tp.emulator.unsupported import NotEmulatedError

_COMPILE_MICROSECONDS = 1  # Nominal: no time that the emulator could measure would say anything about a Gaudi.


class Metric:
    """Counts from the start of the process or from `reset`, and until `stop`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._start = (0, 0, 0)
        self._end: tuple[int, int, int] | None = None

    def reset(self) -> None:
        self._start = _totals()

    def stop(self) -> None:
        self._end = _totals()

    def stats(self) -> list[tuple[str, Any]]:
        """In the bridge's order, since vllm-gaudi reads them by position."""
        hits_before, misses_before, first_recipe = self._start
        hits, misses, last_recipe = self._end or _totals()
        if self._name == "recipe_cache":
            return [("TotalHit", hits - hits_before), ("TotalMiss", misses - misses_before)]
        recipes = DEVICE.recipe_ids[first_recipe:last_recipe]
        return [
            ("TotalNumber", len(recipes)),
            ("TotalTime", len(recipes) * _COMPILE_MICROSECONDS),
            ("AvgTime", _COMPILE_MICROSECONDS if recipes else 0),
            ("recipe", [(recipe, _COMPILE_MICROSECONDS) for recipe in recipes]),
        ]


def _totals() -> tuple[int, int, int]:
    return DEVICE.cache_hits, len(DEVICE.compiled), len(DEVICE.recipe_ids)


@functools.cache
def metric_global(name: str) -> Metric | None:
    if name == "graph_compilation" or (name == "recipe_cache" and DEVICE.flags.cache_metrics):
        return Metric(name)
    return None


@contextlib.contextmanager
def metric_localcontext(name: str) -> Iterator[Metric]:
    if metric_global(name) is None:
        raise NotEmulatedError(f"the metric {name!r} (recipe_cache needs PT_HPU_ENABLE_CACHE_METRICS=1)")
    metric = Metric(name)
    metric.reset()
    try:
        yield metric
    finally:
        metric.stop()
