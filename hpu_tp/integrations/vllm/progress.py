"""Shows the watchdog each step of the engine, since it cannot see the collectives of compiled code."""

from hpu_tp.integrations.vllm.hook_points import DeclinedError, find, surround
from hpu_tp.integrations.vllm.parts import Part


class WatchedSteps(Part):
    name = "watchdog"
    corrects_stock = True  # `off` is where one checks whether a hang is ours.

    def after_wrapping(self) -> None:
        if not self.settings.watchdog:
            raise DeclinedError("HPU_TP_WATCHDOG is not set")
        from hpu_tp.watchdog import watch

        watch.start(self.settings.watchdog)
        group = find("vllm.distributed", "get_tp_group")().cpu_group
        # Every rank calls this once in a step. The fork's older runner has no such method.
        surround(self.runner, "sample_tokens", lambda: watch.record_step(group))

    def describe(self) -> str:
        return f"It reports a step that takes over {self.settings.watchdog:g} s."
