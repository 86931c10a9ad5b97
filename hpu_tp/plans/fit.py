"""Whether a plan applies: to this stack and model, and at each site to this code and this operand."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import get_args

import msgspec
from msgspec import Struct

from hpu_tp.plans.plan_file import Plan, PlannedSite, PlanStack
from hpu_tp.settings import PREFIX, PathText, Settings
from hpu_tp.version import installed_version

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
# Their code makes the operands and runs the steps, mostly in files that are not among a site's callers.
_PACKAGES = ("hpu_tp", "torch", "vllm", "vllm-gaudi", "vllm-hpu-extension", "sglang")
NO_GRAPH = "a step outside an HPU graph"
"""The producer of any operand in a step that is not traced."""


class SiteCall(Struct, frozen=True):
    """One collective, as the program issued it.

    `callers` is a digest of the lines that led to it, and `sources` names their files, each with a digest of its text.
    `producer` is the op that last wrote the operand.
    """

    site: str
    callers: str
    sources: tuple[str, ...]
    dtype: str
    shape: tuple[int, ...]
    producer: str = NO_GRAPH


class ModelIdentity(Struct, frozen=True, tag=True):
    """`name` ends in a digest of the model's structure. `sources` are the files that define its modules."""

    name: str
    sources: tuple[str, ...]


class Joined(Struct, frozen=True, tag=True):
    """What a rank knows when it joins a group. `engine` is empty outside vLLM, and before its model is built."""

    stack: PlanStack
    group: str
    mode: str
    engine: dict[str, str] = {}


def shared_settings(settings: Settings) -> dict[str, str]:
    """By variable. Those that may change which collectives run: all but paths, deadlines and `strict`."""
    return {
        PREFIX + field.name.upper(): str(getattr(settings, field.name))
        for field in msgspec.structs.fields(settings)
        if PathText not in get_args(field.type) and not field.name.endswith(("timeout", "watchdog", "strict"))
    }


def plan_stack(
    settings: Settings,
    environ: Mapping[str, str],
    version: str | None,
    bridge_mode: str,
    world_size: int,
    device: str | None = None,
) -> PlanStack:
    usual = shared_settings(Settings(mode=settings.mode, qk_norm=settings.qk_norm))
    return PlanStack(
        bridge=version,
        bridge_mode=bridge_mode,
        flags=relevant_flags(environ),
        world_size=world_size,
        qk_norm=settings.qk_norm,
        settings={name: value for name, value in shared_settings(settings).items() if value != usual[name]},
        packages=installed_packages(),
        device=device,
    )


@functools.cache
def installed_packages() -> dict[str, str]:
    return {name: version for name in _PACKAGES if (version := installed_version(name))}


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
    if planned.device:
        pairs.append(("device ", planned.device, actual.device))
    for name in sorted(planned.settings.keys() | actual.settings.keys()):
        pairs.append((f"{name}=", planned.settings.get(name, "(unset)"), actual.settings.get(name, "(unset)")))
    pairs += [(f"{name}=", then, now) for name, then, now in changed_flags(planned.flags, actual.flags)]
    pairs += [(f"{name} ", then, actual.packages.get(name, "(absent)")) for name, then in planned.packages.items()]
    return _first_difference(pairs)


def engine_misfit(plan: Plan, engine: Mapping[str, str]) -> str | None:
    return _first_difference((f"{name}=", then, engine[name]) for name, then in plan.engine.items() if name in engine)


def _first_difference(pairs: Iterable[tuple[str, object, object]]) -> str | None:
    for label, then_value, now_value in pairs:
        if then_value != now_value:
            return f"it was verified with {label}{then_value}, and this run has {label}{now_value}"
    return None


def changed_flags(before: Mapping[str, str], after: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    """The name and both values of each flag whose meaning differs."""
    for name in sorted(before.keys() | after.keys()):
        default = _FLAG_DEFAULTS.get(name) or "(unset)"
        then = before.get(name, default)
        now = after.get(name, default)
        if not _same(then, now):
            yield name, then, now


def plan_misfit(plan: Plan, stack: PlanStack) -> str | None:
    """What can be told before the program runs."""
    if plan.version == 1:
        return stack_misfit(plan.stack, stack) or "it has format 1, which does not record the code that was verified"
    return stack_misfit(plan.stack, stack)


def group_misfit(plan: Plan, group: str) -> str | None:
    if group in plan.groups:
        return None
    return f"it was verified on groups of {' and of '.join(plan.groups)}, and this run has a group of {group}"


def model_misfit(plan: Plan, model: ModelIdentity) -> str | None:
    if model.name not in plan.models:
        return f"it was verified with {' and '.join(plan.models) or 'no model'}, and this run has {model.name}"
    return _source_misfit(plan, model.sources)


def call_misfit(plan: Plan, call: SiteCall) -> str | None:
    site = plan.sites.get(call.site)
    if site is None:
        return _source_misfit(plan, call.sources) or "the site was not verified"
    if call.callers not in site.callers:
        return _source_misfit(plan, call.sources) or "it was verified with other callers"
    if not _is_covered(site.shapes, call.dtype, call.shape):
        return f"it was verified on {' and '.join(site.shapes)}, and its operand is {call.dtype}{list(call.shape)}"
    if call.producer not in site.producers:
        return f"it was verified on operands from {' or '.join(site.producers)}, and this one is from {call.producer}"
    return None


def bound(site: PlannedSite, calls: Collection[SiteCall]) -> PlannedSite:
    """The site's verdict, for these calls only."""
    return msgspec.structs.replace(
        site,
        callers=tuple(sorted({call.callers for call in calls})),
        shapes=tuple(sorted(_shape_patterns(calls))),
        producers=tuple(sorted({call.producer for call in calls})),
    )


def _shape_patterns(calls: Collection[SiteCall]) -> Iterator[str]:
    """Where a site met several shapes, its leading sizes are batches and tokens, which no run can try all of."""
    by_kind = defaultdict(set)
    for call in calls:
        by_kind[call.dtype, len(call.shape)].add(call.shape)
    varies = len({call.shape for call in calls}) > 1
    for (dtype, dims), shapes in by_kind.items():
        sizes = [
            "*" if len(set(seen)) > 1 or (varies and dim < dims - 1) else str(seen[0])
            for dim, seen in enumerate(zip(*shapes, strict=True))
        ]
        yield f"{dtype}[{', '.join(sizes)}]"


@functools.lru_cache(maxsize=4096)
def _is_covered(patterns: tuple[str, ...], dtype: str, shape: tuple[int, ...]) -> bool:
    actual = [dtype, *map(str, shape)]
    return any(
        len(wanted) == len(actual) and all(word in ("*", size) for word, size in zip(wanted, actual, strict=True))
        for wanted in (re.findall(r"\w+|\*", pattern) for pattern in patterns)
    )


def _source_misfit(plan: Plan, sources: Iterable[str]) -> str | None:
    for source in sources:
        if source not in plan.sources:
            name = source.rpartition(" ")[0]
            was_verified = any(known.rpartition(" ")[0] == name for known in plan.sources)
            return f"{name} has changed since it was verified" if was_verified else f"{name} was not verified"
    return None


def _same(first: str, second: str) -> bool:
    return _AS_DIGITS.get(first, first) == _AS_DIGITS.get(second, second)
