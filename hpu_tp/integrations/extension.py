"""Cooperates with Intel's vLLM extension, if the runner has loaded it. Nothing here imports it."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

# vllm-gaudi carries its own copy; HabanaAI/vllm-fork installs the separate package.
_PACKAGES = ("vllm_gaudi.extension", "vllm_hpu_extension")


def add_counters(counters: Mapping[str, int]) -> None:
    """Adds the current values of `counters` to each set that the runner gives its profiler.

    The runner does that once a step, outside HPU graphs and compiled code, and only with VLLM_PROFILER_ENABLED.
    """
    for profiler in _loaded("profiler", "HabanaHighLevelProfiler"):
        if not hasattr(profiler, "hpu_tp_counters"):
            profiler.record_counter = _with_our_counters(profiler.record_counter)
        profiler.hpu_tp_counters = counters


def _with_our_counters(record_counter: Any) -> Any:
    @functools.wraps(record_counter)
    def record_both(profiler: Any, ts: float, counter: Mapping[str, Any]) -> None:
        record_counter(profiler, ts, {**counter, **profiler.hpu_tp_counters})

    return record_both


def row_parallel_chunking() -> tuple[int, int] | None:
    """In how many chunks, and from how many tokens on, vllm-gaudi runs its own all-reduces of a row-parallel layer."""
    # get_config() would create the settings, after which the runner's overrides are refused.
    for config in _loaded("runtime", "RUNTIME_CONFIG"):
        with contextlib.suppress(AssertionError):  # How a version without the setting says so.
            if config.row_parallel_chunks > 1:
                return config.row_parallel_chunks, config.row_parallel_chunk_threshold
    return None


def _loaded(module: str, name: str) -> Iterator[Any]:
    for package in _PACKAGES:
        if (found := getattr(sys.modules.get(f"{package}.{module}"), name, None)) is not None:
            yield found
