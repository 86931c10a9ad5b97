"""What the benchmark and its ranks tell each other."""

from typing import Literal

from msgspec import Struct

from hpu_tp.settings import QkNorm

Backend = Literal["gaudi", "emulator", "gloo"]

Samples = dict[str, dict[str, list[float]]]
"""By row, then by column. All ranks return the same names, and as many samples."""


class Variant(Struct, frozen=True):
    calls: Literal["stock", "unguarded", "safe", "auto"]
    qk_norm: QkNorm
    layer_marks: bool = True


STOCK, PR_2228, AUTO = "stock fork", "PR 2228", "hpu_tp auto"
FUSED_ONLY, SAFE, SAFE_ADAPTIVE = "stock, fused q/k", "hpu_tp safe, fused", "hpu_tp safe, adaptive"
VARIANTS = {
    STOCK: Variant("stock", "split"),
    "stock, no layer marks": Variant("stock", "split", layer_marks=False),
    FUSED_ONLY: Variant("stock", "fused"),
    PR_2228: Variant("unguarded", "replicated"),
    SAFE: Variant("safe", "fused"),
    SAFE_ADAPTIVE: Variant("safe", "adaptive"),
    AUTO: Variant("auto", "adaptive"),
}
FLOOR = "floor: collectives"
REORDERING_GATHER = "all_gather, last dim"
"""It needs a copy to put the ranks' parts in order."""
OPERANDS = {"bf16": False, "FP8": True}
"""Whether each linear ends in a view, as vLLM's block-FP8 linears do."""


class Job(Struct, frozen=True, kw_only=True):
    """`measure` names a function of `rank.MEASURES`. Without `model`, the weights are random, sized by `width`."""

    measure: str
    backend: Backend
    nproc: int
    layers: int
    rounds: int
    batch: int
    model: str | None = None
    width: int = 1
    variants: tuple[str, ...] = tuple(VARIANTS)
    batch_scheduling: bool = False


class RankReport(Struct, frozen=True):
    samples: Samples
    emulated: bool
