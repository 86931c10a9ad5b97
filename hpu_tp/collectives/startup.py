"""What must hold, and what starts, before a group's first collective."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch.distributed as dist

from hpu_tp import bridge
from hpu_tp.collectives.agreement import Statement, agree, shared_facts, world_ranks
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.plans.fit import Joined, describe_group, plan_stack
from hpu_tp.plans.gate import TRIAL_FILE, TRIAL_VARIABLE, Gate, gates
from hpu_tp.plans.plan_file import Plan, digest, load_plan
from hpu_tp.settings import Settings


def start_up(
    group: dist.ProcessGroup, settings: Settings, engine: dict[str, str] | None = None
) -> tuple[Settings, Gate | None]:
    """The settings to run with, which are `safe` if the plan does not fit, and the gate of a plan or a trial."""
    settings, gate = _settle_plan(group, settings, engine or {})
    if settings.trace:
        from hpu_tp.tracing.program import record_program

        record_program(settings.trace)
    if settings.watchdog:
        from hpu_tp.watchdog import watch as watchdog

        watchdog.start(settings.watchdog)
    return settings, gate


def _settle_plan(group: dist.ProcessGroup, settings: Settings, engine: dict[str, str]) -> tuple[Settings, Gate | None]:
    plan = None
    refusal = None
    if settings.plan and settings.mode == "auto":
        try:
            plan = load_plan(settings.plan)
        except InputError as error:
            refusal = str(error)  # Raised below, once the other ranks know.
    facts = shared_facts(settings, digest(plan) if plan else None)
    rank, world_size = (
        (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (group.rank(), group.size())
    )
    own_misfit = None
    if gate := _gate_for(plan, settings, rank):
        stack = plan_stack(
            settings, os.environ, bridge.version(), bridge.state().value, world_size, bridge.device_name()
        )
        own_misfit = gate.join(Joined(stack, describe_group(world_ranks(group)), settings.mode, engine))
    agreed = agree(group, Statement(facts, refusal, own_misfit, _late_flag()), settings.start_timeout)
    if agreed.late_flag:
        _refuse_captured_collectives(agreed.late_flag)
    if gate and agreed.misfit:
        gate.fall_back(agreed.misfit)
        return msgspec.structs.replace(settings, mode="safe", plan=None), None
    return settings, gate


def _gate_for(plan: Plan | None, settings: Settings, rank: int) -> Gate | None:
    """None where there is neither a plan nor a trial, and so nothing to ask."""
    key = digest(plan)
    if is_in_trial():
        from hpu_tp.collectives.corruption import put_replay_on_trial
        from hpu_tp.plans.trial_gate import TrialGate

        put_replay_on_trial()
        return gates.setdefault(key, TrialGate(plan, settings.plan, rank, os.environ[TRIAL_VARIABLE]))
    if plan:
        return gates.setdefault(key, Gate(plan, settings.plan, rank, strict=settings.strict))
    return None


def is_in_trial() -> bool:
    """Whether `verify` or `tune` has started this rank. Only then is any of their code loaded."""
    folder = os.environ.get(TRIAL_VARIABLE, "")
    return bool(folder) and Path(folder, TRIAL_FILE).is_file()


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
