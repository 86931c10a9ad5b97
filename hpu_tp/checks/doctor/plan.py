"""Whether the plan fits this machine, as far as that can be told without loading the model."""

from collections.abc import Iterator, Mapping

from hpu_tp.checks.doctor.loading import LoadedBridge, load_bridge
from hpu_tp.checks.doctor.remark import Remark
from hpu_tp.checks.doctor.vllm import VllmSetup, ask_vllm, gaudi_plugins
from hpu_tp.errors import InputError
from hpu_tp.plans.fit import engine_misfit, plan_misfit, plan_stack
from hpu_tp.plans.plan_file import Plan, load_plan
from hpu_tp.settings import Settings


def plan_findings(
    env: Mapping[str, str], loaded: LoadedBridge, settings: Settings, setup: VllmSetup | None
) -> Iterator[Remark]:
    if settings.mode != "auto":
        return
    if not settings.plan:
        reason = "Mode auto has no plan, so it removes safeguards that nobody has tested on this machine."
        yield Remark("note", "no-plan", reason, "Run hpu-tp tune, and set HPU_TP_PLAN.")
        return
    try:
        plan = load_plan(settings.plan)
    except InputError as error:
        yield Remark("problem", "plan-unreadable", f"No rank will start: {error}.", "Correct or unset HPU_TP_PLAN.")
        return
    if loaded.error:
        return
    misfit = _misfit(plan, settings, env, loaded, setup)
    if misfit and gaudi_plugins():  # Its workers start with more variables than the user has set.
        workers_env = {**env, **(setup or ask_vllm(None, env)).flags}
        misfit = _misfit(plan, settings, workers_env, load_bridge(workers_env), setup)
    if misfit:
        outcome = "No rank will start" if settings.strict else "All ranks will fall back to mode safe"
        remedy = "Run hpu-tp tune on this machine, with the variables and options that you serve with."
        yield Remark("problem", "plan-misfit", f"{outcome}, because the plan does not fit: {misfit}.", remedy)
    else:
        reason = f"The plan fits this bridge and these flags, and {_effect(plan)}."
        yield Remark("note", "plan-fits", reason, f"Use it with {_conditions(plan)}.")


def _misfit(
    plan: Plan, settings: Settings, env: Mapping[str, str], loaded: LoadedBridge, setup: VllmSetup | None
) -> str | None:
    """What only a rank can tell is taken to fit."""
    setup = setup or VllmSetup({})
    world_size = setup.world_size or plan.stack.world_size
    actual = plan_stack(settings, env, loaded.version, loaded.state.value, world_size, plan.stack.device)
    return plan_misfit(plan, actual) or engine_misfit(plan, setup.engine)


def _effect(plan: Plan) -> str:
    if plan.replays:
        return "approves replay in compile mode"
    if plan.replay:
        return f"keeps replay off in compile mode ({plan.replay.evidence})"
    return f"removes {len(plan.relaxed)} of {len(plan.sites)} breaks"


def _conditions(plan: Plan) -> str:
    model = " and ".join(plan.models) or "a program without hpu_tp.optimize"
    conditions = [model, f"world size {plan.stack.world_size}", plan.stack.device]
    conditions += [f"{name}={value}" for name, value in plan.engine.items() if value != "None"]
    return ", ".join(filter(None, conditions))
