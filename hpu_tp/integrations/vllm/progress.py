"""Shows the watchdog each step of the engine, since it cannot see the collectives of compiled code."""

from hpu_tp.integrations.vllm.hook_points import find, surround
from hpu_tp.integrations.vllm.parts import Part


class WatchedSteps(Part):
    name = "watchdog"
    subject = "the watchdog's count of steps"

    def after_wrapping(self) -> None:
        if not self.settings.watchdog:
            return
        from hpu_tp.watchdog import watch

        watch.start(self.settings.watchdog)
        group = find("vllm.distributed", "get_tp_group")().cpu_group
        # Every rank calls this once in a step. The fork's older runner has no such method.
        surround(self.runner, "sample_tokens", lambda: watch.record_step(group))
