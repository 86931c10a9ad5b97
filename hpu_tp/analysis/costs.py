"""The cost model behind HPU_TP_ISOLATE_BYTES and HPU_TP_QK_NORM_TOKENS."""

from collections.abc import Callable
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

HIDDEN = 3072
FACTOR_WEIGHTS = HIDDEN * HIDDEN * 5 // 8 + 1024 * HIDDEN
"""In one layer of MiniMax-M2, at any TP size: four strips of q's triangle, and the rows of k."""
FP8_BYTES, BF16_BYTES = 1, 2  # Bytes for each weight.
_LARGEST_POWER = 40
Figure = Annotated[float, Meta(ge=0, le=1e12)]


class Costs(Struct, frozen=True):
    """Of the slowest rank, under HPU-graph replay. `break_us` is what a break before a small all-reduce adds."""

    launch_us: Figure | None = None
    break_us: Figure | None = None
    all_reduce_us: Figure | None = None
    copy_gb_per_s: Figure | None = None
    matmul_tflops: Figure | None = None


class Rates(NamedTuple):
    """The defaults are a Gaudi 2's peak rates, and what its owners report for a launch in real models: 74 to 155 µs."""

    break_us: float = 100.0
    all_reduce_us: float = 100.0
    """With its launch. Owners report 70 to 165 µs."""
    copy_gb_per_s: float = 2450 / 2
    """A copy reads and writes each byte, so it gets half of the memory's bandwidth."""
    matmul_tflops: float = 432.0
    """In bf16. FP8 is taken to be twice as fast."""


def measured_rates(costs: Costs) -> dict[str, float]:
    """The fields of Rates that a probe could time. A launch stands in for what contains one."""
    found = {
        "break_us": costs.break_us or costs.launch_us,
        "all_reduce_us": costs.all_reduce_us or costs.launch_us,
        "copy_gb_per_s": costs.copy_gb_per_s,
        "matmul_tflops": costs.matmul_tflops,
    }
    return {name: value for name, value in found.items() if value}


def isolation_us(rates: Rates, nbytes: int) -> float:
    return nbytes / (rates.copy_gb_per_s * 1e3)


def isolate_bytes(rates: Rates) -> int:
    """The largest power of two whose copy costs no more than the break that it replaces."""
    return _largest_power_of_two(lambda nbytes: isolation_us(rates, nbytes) <= rates.break_us)


def replication_us(rates: Rates, tokens: int, weight_bytes: int = FP8_BYTES) -> float:
    """What the q/k factor adds to one layer: the slower of reading it and multiplying by it."""
    reading = FACTOR_WEIGHTS * weight_bytes / (2 * rates.copy_gb_per_s * 1e3)
    multiplying = 2 * FACTOR_WEIGHTS * tokens / (rates.matmul_tflops * 1e6 * BF16_BYTES / weight_bytes)
    return max(reading, multiplying)


def qk_norm_tokens(rates: Rates, weight_bytes: int = FP8_BYTES, keeps_break: bool = True) -> int:
    """The largest power of two at which the factor costs no more than the all-reduce that it saves, or 0."""
    saved = rates.all_reduce_us + (rates.break_us if keeps_break else 0)
    return _largest_power_of_two(lambda tokens: replication_us(rates, tokens, weight_bytes) <= saved)


def _largest_power_of_two(pays: Callable[[int], bool]) -> int:
    """Rounding down keeps a threshold on the paying side, and steady from one noisy probe to the next."""
    return max((2**power for power in range(_LARGEST_POWER + 1) if pays(2**power)), default=0)
