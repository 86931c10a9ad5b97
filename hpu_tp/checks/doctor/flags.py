"""Variables that the bridge cannot read, that conflict, that kill ranks or that cost time."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from hpu_tp.bridge import State
from hpu_tp.checks.doctor.remark import Remark
from hpu_tp.settings import Settings

MODE = "PT_HPU_LAZY_MODE"
COLLECTIVES = "PT_HPU_ENABLE_LAZY_COLLECTIVES"
_SFG = "PT_HPU_ENABLE_SFG"

# Names and types are those of the bridge's scripts/env_flags.yaml.
_WRONG_RESULTS = {
    "PT_HPU_EMULATE_DISTRIBUTED": "the bridge only pretends to communicate",
    "PT_COMPILE_ONLY_MODE": "the bridge compiles graphs without running them",
}
_OP_LIMITS = ("PT_HPU_MAX_COMPOUND_OP_SIZE", "PT_HPU_MAX_ACCUM_SIZE")
_INTEGERS = (*_OP_LIMITS, "PT_HPU_LAZY_ACC_PAR_MODE", "PT_HPU_LAZY_ACC_VIEW_OPS_MODE")
_BOOLEANS = (
    *_WRONG_RESULTS,
    COLLECTIVES,
    _SFG,
    "PT_HPU_ENABLE_CACHE_METRICS",
    "PT_HPU_ENABLE_SYNAPSE_OUTPUT_PERMUTE",
    "PT_HPU_ENABLE_EXECUTION_THREAD",
    "PT_HPU_ENABLE_STAGE_SUBMISSION",
    "PT_HPU_DISABLE_ASYNC_COLLECTIVE",
    "PT_HPU_USE_PT_STORE_SYNC",
    "PT_ENABLE_HABANA_STREAMASYNC",
    "PT_ENABLE_INT64_SUPPORT",
)
_FORMS = {
    MODE: ("[01]", "0 or 1"),  # The bridge parses it in three ways, which agree only on these.
    **dict.fromkeys(_BOOLEANS, ("1|0|true|false|", "1, 0, true or false")),
    **dict.fromkeys(_INTEGERS, ("[0-9]*|0x[0-9a-f]+", "a whole number")),
}


class _Costly(NamedTuple):
    name: str
    values: str
    """A pattern for the values that its reader takes as the costly choice."""
    states: Collection[State]
    rule: str
    effect: str
    unless: str = ""


_LAZY, _COMPILE, _ANY = (State.LAZY, State.LAZY_COLLECTIVES), (State.EAGER,), tuple(State)
_ON, _NOT_ON = "1|true", "(?!(1|true)\\Z).*"
_BREAKS = "makes the bridge break the graph by itself, which adds launches"
_PROFILERS = {
    "HABANA_PROFILE": r"(?!(0|profile_api_light)\Z).+",  # The bridge itself sets the second.
    "VLLM_PROFILER_ENABLED": f"{_ON}|full",
    "VLLM_HPU_LOG_STEP_GRAPH_COMPILATION": _ON,
    "VLLM_TORCH_PROFILER_DIR": ".+",
    "VLLM_PT_PROFILE": ".+",
    "VLLM_PROFILE_PROMPT": ".+",
    "VLLM_PROFILE_DECODE": ".+",
    "VLLM_PROFILE_STEPS": ".+",
    "HPU_TP_TRACE": ".+",
}
_COSTLY = (
    *(
        _Costly(name, ".+", _LAZY, "extra-breaks", _BREAKS, ", unless it is there to save memory")
        for name in _OP_LIMITS
    ),
    _Costly(
        "PT_HPU_USE_PT_STORE_SYNC",
        _ON,
        _ANY,
        "host-barriers",
        "puts a host barrier before collectives",
        ", unless it is there to cure device timeouts",
    ),
    _Costly(
        "PT_HPU_ENABLE_ALLREDUCE_GRAPH_SPLIT",
        "0|off|no?|f|false",
        _COMPILE,
        "no-graph-split",
        "saves no launch, and a Gaudi 2 user has reported corrupt batched output with it",
    ),
    _Costly(
        "VLLM_HPU_FORCE_CHANNEL_FP8",
        _NOT_ON,
        _ANY,
        "block-fp8",
        "makes each block-FP8 linear layer dequantize its weight at each call",
        ", unless you need the block scales",
    ),
    _Costly(
        "HPU_FUSED_MOE", r"(?!1\Z).*", _COMPILE, "extra-breaks", "adds eager calls or graph breaks to each MoE layer"
    ),
    _Costly(
        "VLLM_ROW_PARALLEL_CHUNKS",
        r"\s*0*([2-9]|[1-9][0-9]+)\s*",
        _COMPILE,
        "extra-breaks",
        "breaks the compiled graph in each row-parallel layer that it cuts into chunks",
        ", unless you have measured a gain",
    ),
    _Costly(
        "VLLM_FULL_WARMUP",
        rf"\s*({_ON})\s*",
        _COMPILE,
        "full-warmup",
        "stops the server at any shape that warm-up missed, and can slow a model with many experts on a rank",
    ),
    *(
        _Costly(name, values, _ANY, "profiler-on", "has left a profiler on, which slows the host and skews timings")
        for name, values in _PROFILERS.items()
    ),
)


def is_on(env: Mapping[str, str], name: str) -> bool:
    return env.get(name, "").lower() in ("1", "true")


def unreadable_flags(env: Mapping[str, str]) -> Iterator[Remark]:
    for name, (form, valid) in _FORMS.items():
        if name in env and not re.fullmatch(form, env[name], re.IGNORECASE):
            reason = f"{name}={env[name]!r} is not a value that the bridge can read."
            yield Remark("problem", "unreadable-flag", reason, f"Set it to {valid}, with no spaces or line ends.")


def conflicting_flags(
    env: Mapping[str, str], state: State, settings: Settings, *, under_vllm_gaudi: bool
) -> Iterator[Remark]:
    # Intel's Docker server exports both flags whatever the mode, so only a mode that nobody chose is worth a word.
    if state is State.EAGER and is_on(env, COLLECTIVES) and MODE not in env and not is_on(env, _SFG):
        reason = f"{COLLECTIVES} is on, but the bridge is in compile mode, which ignores it."
        yield Remark("note", "lazy-collectives-in-eager-mode", reason, f"For lazy mode, set {MODE}=1.")
    if state is State.LAZY and not is_on(env, COLLECTIVES):
        reason = "Lazy collectives are off, so capturing an HPU graph aborts at its first collective."
        if set_later := under_vllm_gaudi and COLLECTIVES not in env:
            reason += " vllm-gaudi turns them on, but in time only for workers that it spawns."
        harmless = set_later or env.get(COLLECTIVES, "").lower() in ("0", "false")
        yield Remark("note" if harmless else "problem", "lazy-collectives-off", reason, f"export {COLLECTIVES}=true")
    if (state is State.LAZY and is_on(env, COLLECTIVES)) or (state is State.EAGER and env.get(MODE) == "1"):
        reason = f"The bridge is {state.value}, not what {MODE} and {COLLECTIVES} ask for: it was loaded without them."
        remedy = "Export them in the shell, and check what sitecustomize or a .pth file imports or sets."
        yield Remark("problem", "flag-too-late", reason, remedy)
    if is_on(env, _SFG) and not is_on(env, COLLECTIVES):
        reason = f"{_SFG} needs {COLLECTIVES}: without it the bridge aborts when it opens the device."
        yield Remark("problem", "sfg-without-lazy-collectives", reason, f"Set {COLLECTIVES}=true, or unset {_SFG}.")
    for name, effect in _WRONG_RESULTS.items():
        if is_on(env, name):
            yield Remark("problem", "wrong-results", f"With {name}, {effect}: results are garbage.", f"unset {name}")
    if settings.plan and settings.mode != "auto":
        reason = f"HPU_TP_PLAN is set, but HPU_TP_MODE={settings.mode} ignores it."
        yield Remark("problem", "plan-ignored", reason, "Unset HPU_TP_MODE to use the plan, or unset HPU_TP_PLAN.")


def fatal_flags(env: Mapping[str, str]) -> Iterator[Remark]:
    if env.get("HCCL_PRIM_COLLECTIVE_MASK", "").strip() in ("2", "0x2"):
        reason = "HCCL_PRIM_COLLECTIVE_MASK=2 has killed every rank of a Gaudi 2 user's server."
        yield Remark("problem", "kills-ranks", reason, "unset HCCL_PRIM_COLLECTIVE_MASK")
    chunks, boundaries = (env.get(name, "") for name in ("VLLM_MOE_CHUNK", "VLLM_MOE_TOKEN_BOUNDARY"))
    if chunks and (not boundaries or chunks.count(",") != boundaries.count(",")):
        reason = "VLLM_MOE_CHUNK needs a VLLM_MOE_TOKEN_BOUNDARY with as many values."
        yield Remark("problem", "kills-ranks", reason, "Set both, or unset VLLM_MOE_CHUNK.")


def slow_flags(env: Mapping[str, str], state: State) -> Iterator[Remark]:
    for flag in _COSTLY:
        value = env.get(flag.name)
        if state in flag.states and value is not None and re.fullmatch(flag.values, value, re.IGNORECASE | re.DOTALL):
            yield Remark("note", flag.rule, f"{flag.name}={value!r} {flag.effect}.", f"unset {flag.name}{flag.unless}")
