"""What must hold, and what starts, before a group's first collective."""

import os

import msgspec
import torch.distributed as dist

from hpu_tp import bridge
from hpu_tp.collectives import steps
from hpu_tp.collectives.agreement import Statement, agree, shared_facts, world_ranks
from hpu_tp.collectives.sites import SiteGate
from hpu_tp.collectives.stack_facts import plan_stack
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.plans import sightings as seen
from hpu_tp.plans.plan import Plan, describe_group, group_misfit, model_misfit, stack_misfit
from hpu_tp.plans.plan_file import digest, load_plan
from hpu_tp.settings import Settings

_gates: dict[str | None, SiteGate] = {}


def start_up(group: dist.ProcessGroup, settings: Settings) -> tuple[Settings, SiteGate | None]:
    """The settings to run with, which are `safe` if the plan does not fit, and the gate if sites need names."""
    _refuse_late_flag()
    settings, gate = _settle_plan(group, settings)
    if settings.trace:
        from hpu_tp.tracing.program import record_program

        record_program(settings.trace)
    if settings.watchdog:
        from hpu_tp.watchdog import watch as watchdog

        watchdog.start(settings.watchdog)
    return settings, gate


def _settle_plan(group: dist.ProcessGroup, settings: Settings) -> tuple[Settings, SiteGate | None]:
    plan = refusal = None
    if settings.plan and settings.mode == "auto":
        try:
            plan = load_plan(settings.plan)
        except InputError as error:
            refusal = str(error)  # Raised below, once the other ranks know.
    plan_digest = digest(plan) if plan else None
    facts = shared_facts(settings, plan_digest)
    if plan is None and not os.environ.get(seen.FOLDER_VARIABLE):
        agree(group, Statement(facts, refusal), settings.start_timeout)
        return settings, None

    rank, world_size = (
        (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (group.rank(), group.size())
    )
    gate = _gates.setdefault(plan_digest, SiteGate(plan, settings.plan, rank))
    stack = plan_stack(settings, os.environ, bridge.version(), bridge.state(), world_size)
    joined = seen.Joined(stack, describe_group(world_ranks(group)), settings.mode)
    gate.report(joined)
    own_misfit = gate.misfit or _misfit(plan, joined) if plan else None
    if misfit := agree(group, Statement(facts, refusal, own_misfit), settings.start_timeout):
        gate.fall_back(misfit)
        return msgspec.structs.replace(settings, mode="safe", plan=None), None
    return settings, gate


def _misfit(plan: Plan, joined: seen.Joined) -> str | None:
    return (
        stack_misfit(plan.stack, joined.stack)
        or group_misfit(plan, joined.group)
        or model_misfit(plan, steps.optimized_models)
    )


def _refuse_late_flag() -> None:
    """Otherwise the first collective of the first capture aborts, deep in warm-up."""
    flag = "PT_HPU_ENABLE_LAZY_COLLECTIVES"
    if bridge.state() is bridge.State.LAZY and bridge.flag_is_on(flag):
        raise HpuTpError(
            f"{flag}={os.environ[flag]} was set after habana_frameworks.torch was imported, so it has no effect: "
            "export it, or call hpu_tp.enable_lazy_collectives() before importing torch"
        )
