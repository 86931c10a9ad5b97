"""What must hold, and what starts, before a group's first collective."""

import os

import torch.distributed as dist

from hpu_tp import bridge
from hpu_tp.errors import HpuTpError
from hpu_tp.settings import Settings


def start_up(group: dist.ProcessGroup, settings: Settings) -> None:
    _refuse_late_flag()
    if settings.trace:
        from hpu_tp.tracing.program import record_program

        record_program(settings.trace)
    if settings.watchdog:
        from hpu_tp.tracing import watchdog

        watchdog.start(settings.watchdog)


def _refuse_late_flag() -> None:
    """Otherwise the first collective of the first capture aborts, deep in warm-up."""
    flag = "PT_HPU_ENABLE_LAZY_COLLECTIVES"
    if bridge.state() is bridge.State.LAZY and bridge.flag_is_on(flag):
        raise HpuTpError(
            f"{flag}={os.environ[flag]} was set after habana_frameworks.torch was imported, so it has no effect: "
            "export it, or call hpu_tp.enable_lazy_collectives() before importing torch"
        )
