"""What the bridge really sends for a collective, after its hidden casts."""

import math

from hpu_tp.analysis.events import Collective, Stack
from hpu_tp.kinds import KINDS

_SUMMED_AS_IS = ("float32", "bfloat16")
_EXCHANGED_AS_IS = (*_SUMMED_AS_IS, "int32", "int64", "float8_e4m3fn", "float8_e5m2")


def is_cast(event: Collective, stack: Stack) -> bool:
    """Whether the bridge converts the operand to fp32 and back."""
    if not event.on_device or (event.dtype == "float16" and stack.sums_fp16):
        return False
    cast = KINDS[event.kind].cast
    if cast is None or (cast == "sum unless lazy" and stack.group == "lazy"):
        return False
    return event.dtype not in (_EXCHANGED_AS_IS if cast == "exchange" else _SUMMED_AS_IS)


def is_padded(event: Collective) -> bool:
    """1-byte values travel in pairs."""
    return event.nbytes % 2 == 1


def wire_bytes(event: Collective, stack: Stack) -> int:
    return 4 * math.prod(event.shape) if is_cast(event, stack) else event.nbytes + is_padded(event)
