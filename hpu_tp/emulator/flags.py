"""The bridge's PT_HPU_* variables, parsed as the bridge parses them."""

import math
import re
from collections.abc import Mapping

from hpu_tp.errors import InputError

# Any other value of these changes where the bridge breaks or what it computes, in a way that is not emulated.
_FIXED_SWITCHES = {
    "PT_HPU_EMULATE_DISTRIBUTED": False,
    "PT_HPU_ENABLE_REFINE_DYNAMIC_SHAPES": False,
    "PT_HPU_GPU_MIGRATION": False,
    "PT_HPU_LAZY_COLLECTIVES_HOLD_TENSORS": True,
}
_FIXED_NUMBERS = {"PT_HPU_LAZY_ACC_VIEW_OPS_MODE": 0, "PT_HPU_STAGE_SUBMISSION_MODE": 2}
_FIXED_EMPTY = ("PT_HPU_AUTOCAST_FP32_OPS_LIST", "PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST")


class Flags:
    def __init__(self, env: Mapping[str, str]) -> None:
        _refuse_unemulated(env)
        self.lazy_mode = int(env.get("PT_HPU_LAZY_MODE", "1"))
        self.lazy_collectives = switch(env, "PT_HPU_ENABLE_LAZY_COLLECTIVES", False) and self.lazy_mode != 0
        self.signal_from_graph = switch(env, "PT_HPU_ENABLE_SFG", False)
        self.output_permute = switch(env, "PT_HPU_ENABLE_SYNAPSE_OUTPUT_PERMUTE", True)
        self.view_fusion = switch(env, "PT_HPU_ENABLE_COLLECTIVE_VIEW_FUSE", True)
        self.accumulation_thread = self.lazy_mode == 1 and _number(env, "PT_HPU_LAZY_ACC_PAR_MODE", 1) != 0
        self.asynchronous_streams = switch(env, "PT_ENABLE_HABANA_STREAMASYNC", True)
        self.store_sync = switch(env, "PT_HPU_USE_PT_STORE_SYNC", False)
        self.cache_metrics = switch(env, "PT_HPU_ENABLE_CACHE_METRICS", False)
        self.int64 = switch(env, "PT_ENABLE_INT64_SUPPORT", False)
        self.stage_submission = switch(env, "PT_HPU_ENABLE_STAGE_SUBMISSION", True)
        self.first_stage_ops = _number(env, "PT_HPU_MAX_COMPOUND_OP_SIZE_SS", 10)
        self.max_compound_ops = _number(env, "PT_HPU_MAX_COMPOUND_OP_SIZE", math.inf)
        self.max_accumulated_ops = _number(env, "PT_HPU_MAX_ACCUM_SIZE", math.inf)
        self.generation = int(own_variable(env, "HPU_EMULATOR_GAUDI", "[23]", "2 or 3") or 3)


def switch(env: Mapping[str, str], name: str, default: bool) -> bool:
    value = env.get(name, "").lower()
    if value not in ("", "0", "1", "true", "false"):
        raise InputError(f"{name}={env[name]!r} is fatal in the Gaudi bridge: use 1, 0, true or false")
    return value in ("1", "true") if value else default


def _number(env: Mapping[str, str], name: str, default: float) -> float:
    value = env.get(name, "")
    try:
        return int(value, 16 if value.lower().startswith("0x") else 10) if value else default
    except ValueError:
        raise InputError(f"{name}={value!r} is fatal in the Gaudi bridge: use a whole number") from None


def own_variable(env: Mapping[str, str], name: str, pattern: str, advice: str) -> str:
    """One of the emulator's variables, or "" if it is unset."""
    value = env.get(name, "").strip()
    if value and not re.fullmatch(pattern, value):
        raise InputError(f"{name}={value!r} is not valid: use {advice}")
    return value


def free_bytes(env: Mapping[str, str]) -> float:
    return float(own_variable(env, "HPU_EMULATOR_FREE_MIB", "[0-9]+", "a whole number") or math.inf) * 2**20


def _refuse_unemulated(env: Mapping[str, str]) -> None:
    if env.get("PT_HPU_LAZY_MODE", "1") not in ("0", "1", "2"):
        raise InputError(f"PT_HPU_LAZY_MODE={env['PT_HPU_LAZY_MODE']!r} is not emulated: use 0, 1 or 2")
    changed = [name for name, value in _FIXED_SWITCHES.items() if switch(env, name, value) != value]
    changed += [name for name, value in _FIXED_NUMBERS.items() if _number(env, name, value) != value]
    changed += [name for name in _FIXED_EMPTY if env.get(name)]
    if changed:
        raise InputError(f"{changed[0]}={env[changed[0]]!r} is not emulated: unset it")
