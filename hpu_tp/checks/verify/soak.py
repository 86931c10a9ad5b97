"""A long run of the built-in workload, in which nothing may differ, hang or leak."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np

from hpu_tp.checks.verify.minimax import STEPS_PER_RUN, MiniMaxWorkload
from hpu_tp.checks.verify.verifier import Verifier
from hpu_tp.settings import Mode

MOST_GROWTH = 16 * 2**20


def check_soak(verifier: Verifier, mode: Mode, plan: Path | None, steps: int) -> None:
    workload = cast(MiniMaxWorkload, verifier.workload)
    runs = max(3, math.ceil(steps / STEPS_PER_RUN))
    if verifier.check_mode(mode, plan, runs):
        verifier.add(f"memory stays flat over {runs * STEPS_PER_RUN:,} steps", *judge_memory(workload.memory))


def judge_memory(samples: Sequence[np.ndarray]) -> tuple[bool, str]:
    """Each sample is [rank, host or device], in bytes. The first may come before all caches are warm."""
    growth = (samples[-1] - samples[1]).max(axis=0)
    told = [
        f"{where} {samples[-1][:, index].max() / 2**20:.1f} MiB ({growth[index] / 2**20:+.1f} since warm-up)"
        for index, where in enumerate(("host", "device"))
    ]
    return bool(growth.max() <= MOST_GROWTH), f"the worst rank has {', '.join(told)}; the limit is +{MOST_GROWTH >> 20}"
