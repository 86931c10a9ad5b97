"""Whether the plan opens, and fits as far as can be told without running the model."""

from collections.abc import Iterator, Mapping

from hpu_tp.checks.doctor.loaded_bridge import LoadedBridge
from hpu_tp.checks.doctor.remarks import Remark
from hpu_tp.errors import InputError
from hpu_tp.plans.fit import plan_misfit, plan_stack
from hpu_tp.plans.plan_file import load_plan
from hpu_tp.settings import Settings

_TUNE = "Run hpu-tp tune on this machine, with the variables that you serve with."


def plan_findings(env: Mapping[str, str], loaded: LoadedBridge, settings: Settings) -> Iterator[Remark]:
    if not settings.plan or settings.mode != "auto":
        return
    try:
        plan = load_plan(settings.plan)
    except InputError as error:
        yield Remark("problem", "plan-unreadable", f"No rank will start: {error}.", "Correct or unset HPU_TP_PLAN.")
        return
    if loaded.error:
        return
    actual = plan_stack(settings, env, loaded.version, loaded.state.value, plan.stack.world_size)
    if misfit := plan_misfit(plan, actual):
        reason = f"All ranks will fall back to mode safe, because the plan does not fit: {misfit}."
        yield Remark("problem", "plan-misfit", reason, _TUNE)
    else:
        removed = sum(site.verdict != "keep" for site in plan.sites.values())
        reason = f"The plan fits this bridge and these flags, and removes {removed} of {len(plan.sites)} breaks."
        model = " and ".join(plan.models) or "a program without hpu_tp.optimize"
        yield Remark("note", "plan-fits", reason, f"Use it with {model}, on {plan.stack.world_size} ranks.")
