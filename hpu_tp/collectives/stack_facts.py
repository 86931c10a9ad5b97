"""The facts that ranks must share, and those that a plan is bound to. It loads no torch."""

from collections.abc import Mapping
from typing import get_args

import msgspec

from hpu_tp.bridge import State
from hpu_tp.plans.plan import PlanStack, relevant_flags
from hpu_tp.settings import PREFIX, PathText, Settings


def shared_settings(settings: Settings) -> dict[str, str]:
    """By variable. Paths and deadlines are each rank's own; any other setting may change which collectives run."""
    return {
        PREFIX + field.name.upper(): str(getattr(settings, field.name))
        for field in msgspec.structs.fields(settings)
        if PathText not in get_args(field.type) and not field.name.endswith(("timeout", "watchdog"))
    }


def plan_stack(
    settings: Settings, environ: Mapping[str, str], version: str | None, state: State, world_size: int
) -> PlanStack:
    usual = shared_settings(Settings(mode=settings.mode, qk_norm=settings.qk_norm))
    return PlanStack(
        bridge=version,
        bridge_mode=state.value,
        flags=relevant_flags(environ),
        world_size=world_size,
        qk_norm=settings.qk_norm,
        settings={name: value for name, value in shared_settings(settings).items() if value != usual[name]},
    )
