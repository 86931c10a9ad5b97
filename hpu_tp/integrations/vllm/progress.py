"""Shows the watchdog each step of the engine, since it cannot see the collectives of compiled code."""

import functools
from typing import Any

from hpu_tp.integrations.vllm.hook_points import find
from hpu_tp.integrations.vllm.parts import Part


class WatchedSteps(Part):
    subject = "the watchdog's count of steps"

    def after_wrapping(self) -> None:
        if not self.settings.watchdog:
            return
        from hpu_tp.watchdog import watch

        watch.start(self.settings.watchdog)
        # Every rank calls this once in a step. The fork's older runner has no such method.
        if (run := getattr(self.runner, "sample_tokens", None)) is None:
            return
        group = find("vllm.distributed", "get_tp_group")().cpu_group

        @functools.wraps(run)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            watch.record_step(group)
            return run(*args, **kwargs)

        self.runner.sample_tokens = recorded
