"""What must hold, and what starts, before a group's first collective."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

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
        _meet(group, Statement(facts, refusal), settings)
        return settings, None

    rank, world_size = (
        (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (group.rank(), group.size())
    )
    gate = _gates.setdefault(plan_digest, SiteGate(plan, settings.plan, rank))
    stack = plan_stack(settings, os.environ, bridge.version(), bridge.state(), world_size)
    joined = seen.Joined(stack, describe_group(world_ranks(group)), settings.mode)
    gate.report(joined)
    own_misfit = gate.misfit or _misfit(plan, joined) if plan else None
    if misfit := _meet(group, Statement(facts, refusal, own_misfit), settings):
        gate.fall_back(misfit)
        return msgspec.structs.replace(settings, mode="safe", plan=None), None
    return settings, gate


def _misfit(plan: Plan, joined: seen.Joined) -> str | None:
    return (
        stack_misfit(plan.stack, joined.stack)
        or group_misfit(plan, joined.group)
        or model_misfit(plan, steps.optimized_models)
    )


def _meet(group: dist.ProcessGroup, statement: Statement, settings: Settings) -> str | None:
    """Returns why the plan does not fit, if any rank found so."""
    agreed = agree(group, msgspec.structs.replace(statement, late_flag=_late_flag()), settings.start_timeout)
    if agreed.late_flag:
        _refuse_captured_collectives(agreed.late_flag)
    return agreed.misfit


def _late_flag() -> str | None:
    flag = "PT_HPU_ENABLE_LAZY_COLLECTIVES"
    if bridge.state() is not bridge.State.LAZY or not bridge.flag_is_on(flag):
        return None
    return (
        f"{flag}={os.environ[flag]} was set after habana_frameworks.torch was imported, so it has no effect, and an "
        "HPU graph cannot hold a collective: export it, or call hpu_tp.enable_lazy_collectives() before importing torch"
    )


@functools.cache
def _refuse_captured_collectives(reason: str) -> None:
    """The bridge would abort there on the ranks with a late flag, and leave the others waiting."""
    from hpu_tp.tracing.groups import Call, intercept_collectives

    refusing = contextlib.ExitStack()

    def refuse(call: Call, issue: Callable[[], Any]) -> Any:
        on_device = any(not x.is_cpu for x in call.inputs + call.outputs)
        if on_device and bridge.capture.graph() is not None:
            raise HpuTpError(reason)
        return issue()

    def follow(action: str, graph: object) -> None:
        refusing.close()
        if action == "capture_begin":
            refusing.enter_context(intercept_collectives(refuse))

    bridge.protect_captures(follow)
