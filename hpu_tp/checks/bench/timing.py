"""Takes the variants in turns, so that all meet the same machine."""

import gc
import time
from collections.abc import Callable, Mapping

from hpu_tp.watchdog import watch as watchdog

Trial = Callable[[], float]
MILLISECONDS, MICROSECONDS = 1e3, 1e6


def interleaved(trials: Mapping[str, Trial], rounds: int, warm_ups: int = 1) -> dict[str, list[float]]:
    """One sample of each trial in each round. The order rotates, so that none is always first."""
    names = list(trials)
    samples: dict[str, list[float]] = {name: [] for name in names}
    # A trial pays for collecting its own garbage, but not the last one's, nor for a walk over all of torch's objects.
    gc.freeze()
    try:
        for turn in range(warm_ups + rounds):
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                gc.collect()
                samples[name].append(trials[name]())
                watchdog.show_progress()
    finally:
        gc.unfreeze()
    return {name: taken[warm_ups:] for name, taken in samples.items()}


def timed(
    action: Callable[[], object], scale: float, calls: int = 1, clock: Callable[[], float] = time.perf_counter
) -> Trial:
    """The time of one call, in seconds times `scale`."""

    def trial() -> float:
        start = clock()
        for _ in range(calls):
            action()
        return (clock() - start) * scale / calls

    return trial
