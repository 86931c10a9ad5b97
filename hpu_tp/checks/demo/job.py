"""What the demo and its ranks tell each other."""

from typing import Literal

from msgspec import Struct

from hpu_tp.settings import QkNorm

STEPS = 6
"""Tokens generated for each prompt: a prefill, a decode step that captures, and replays."""

Backend = Literal["gaudi", "emulator", "gloo"]


class Variant(Struct, frozen=True):
    calls: Literal["stock", "unguarded", "off", "safe", "auto"]
    qk_norm: QkNorm


def variants(qk_norm: QkNorm = "adaptive") -> dict[str, Variant]:
    """`unguarded` is vllm-fork PR 2228: no mark_step before a collective, and replicated q/k projections."""
    return {
        "stock": Variant("stock", "split"),
        "unguarded": Variant("unguarded", "replicated"),
        "safe_fused": Variant("safe", "fused"),
        "safe": Variant("safe", qk_norm),
        "auto": Variant("auto", qk_norm),
    }


class Job(Struct, frozen=True, kw_only=True):
    model: str
    layers: int
    backend: Backend
    dtype: str
    expert_parallel: bool
    prompts: list[list[int]]
    variants: dict[str, Variant]


class Counts(Struct, frozen=True):
    """Of one decode step. Only lazy mode has launches."""

    launches: int | None
    collectives: int


class RankReport(Struct, frozen=True):
    counts: dict[str, Counts]
    graphs: bool
    replicated_bytes: int
