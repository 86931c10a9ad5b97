"""Counts collectives at the process group, for the demo and the benchmark."""

from collections.abc import Callable
from typing import Any

from hpu_tp.tracing.groups import Call, intercept_collectives


def collectives_of(action: Callable[[], object]) -> int:
    count = 0

    def counting(_call: Call, issue: Callable[[], Any]) -> Any:
        nonlocal count
        count += 1
        return issue()

    with intercept_collectives(counting):
        action()
    return count
