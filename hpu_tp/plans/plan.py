"""Plans: the sites whose breaks a run has shown to be removable, and the stack on which it did."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import Struct

from hpu_tp.analysis.rules import Grade, Verdict

FORMAT = "hpu_tp plan"
VERSION = 1

# The flags that change where the bridge breaks, what it compiles or how it orders collectives, with their defaults.
# Lazy mode and lazy collectives are judged by what the bridge loaded instead.
_FLAG_DEFAULTS = {
    "PT_ENABLE_HABANA_STREAMASYNC": "true",
    "PT_ENABLE_INT64_SUPPORT": "false",
    "PT_HPUGRAPH_DISABLE_TENSOR_CACHE": "",
    "PT_HPU_DISABLE_ASYNC_COLLECTIVE": "false",
    "PT_HPU_EMULATE_DISTRIBUTED": "false",
    "PT_HPU_ENABLE_COLLECTIVE_VIEW_FUSE": "true",
    "PT_HPU_ENABLE_EXECUTION_THREAD": "true",
    "PT_HPU_ENABLE_HPUGRAPH_THREAD": "true",
    "PT_HPU_ENABLE_REFINE_DYNAMIC_SHAPES": "",
    "PT_HPU_ENABLE_SFG": "false",
    "PT_HPU_ENABLE_STAGE_SUBMISSION": "true",
    "PT_HPU_ENABLE_SYNAPSE_OUTPUT_PERMUTE": "true",
    "PT_HPU_LAZY_ACC_PAR_MODE": "1",
    "PT_HPU_LAZY_ACC_VIEW_OPS_MODE": "0",
    "PT_HPU_LAZY_COLLECTIVES_HOLD_TENSORS": "true",
    "PT_HPU_MAX_ACCUM_SIZE": "",
    "PT_HPU_MAX_COMPOUND_OP_SIZE": "",
    "PT_HPU_MAX_COMPOUND_OP_SIZE_SS": "10",
    "PT_HPU_QUEUE_SYNLAUNCHES": "true",
    "PT_HPU_STAGE_SUBMISSION_MODE": "2",
    "PT_HPU_USE_PT_STORE_SYNC": "false",
    "PT_HPU_WEIGHT_SHARING": "",
}
_AS_DIGITS = {"true": "1", "false": "0"}


class PlanStack(Struct, frozen=True, kw_only=True):
    """`flags` and `settings` hold only the variables that differ from their defaults."""

    bridge: str | None
    bridge_mode: str
    flags: dict[str, str]
    world_size: int
    qk_norm: str
    settings: dict[str, str]

    @property
    def emulated(self) -> bool:
        return (self.bridge or "").endswith("+emulated")


class Site(Struct, frozen=True, omit_defaults=True):
    """`verdict` is the boldest treatment allowed. `evidence` says why `tune` pinned the site."""

    verdict: Verdict
    rule: str
    grade: Grade
    evidence: str = ""


class Verification(Struct, frozen=True, kw_only=True):
    """A fault that shows in `fault_rate` of all runs would have escaped these with a chance of `miss_chance`."""

    workload: str
    clean_runs: int
    fault_rate: float
    miss_chance: float


class Plan(Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    stack: PlanStack
    groups: list[str]
    models: list[str]
    verification: Verification | None = None
    sites: dict[str, Site]


def relevant_flags(environ: Mapping[str, str]) -> dict[str, str]:
    given = {name: environ.get(name, "").strip().lower() for name in _FLAG_DEFAULTS}
    return {name: text for name, text in given.items() if text and not _same(text, _FLAG_DEFAULTS[name])}


def describe_group(ranks: Sequence[int]) -> str:
    """Equal for all groups of one kind, such as the tensor-parallel ones."""
    stride = ranks[1] - ranks[0] if len(ranks) > 1 else 1
    return f"{len(ranks)} ranks" + (f", {stride} apart" if stride != 1 else "")


def stack_misfit(planned: PlanStack, actual: PlanStack) -> str | None:
    """The first reason, if any, why a plan for one stack says nothing about another."""
    pairs: list[tuple[str, object, object]] = [
        ("bridge ", planned.bridge, actual.bridge),
        ("bridge mode ", planned.bridge_mode, actual.bridge_mode),
        ("world size ", planned.world_size, actual.world_size),
        ("HPU_TP_QK_NORM=", planned.qk_norm, actual.qk_norm),
    ]
    for name in sorted(planned.settings.keys() | actual.settings.keys()):
        pairs.append((f"{name}=", planned.settings.get(name, "(unset)"), actual.settings.get(name, "(unset)")))
    pairs += [(f"{name}=", then, now) for name, then, now in changed_flags(planned.flags, actual.flags)]
    for label, then_value, now_value in pairs:
        if then_value != now_value:
            return f"it was verified with {label}{then_value}, and this run has {label}{now_value}"
    return None


def changed_flags(before: Mapping[str, str], after: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    """The name and both values of each flag whose meaning differs."""
    for name in sorted(before.keys() | after.keys()):
        default = _FLAG_DEFAULTS.get(name) or "(unset)"
        then, now = before.get(name, default), after.get(name, default)
        if not _same(then, now):
            yield name, then, now


def group_misfit(plan: Plan, group: str) -> str | None:
    if group in plan.groups:
        return None
    return f"it was verified on groups of {' and of '.join(plan.groups)}, and this run has a group of {group}"


def model_misfit(plan: Plan, models: Iterable[str]) -> str | None:
    for model in models:
        if model not in plan.models:
            return f"it was verified with {' and '.join(plan.models) or 'no model'}, and this run has {model}"
    return None


def _same(first: str, second: str) -> bool:
    return _AS_DIGITS.get(first, first) == _AS_DIGITS.get(second, second)
