"""The ways to run the built-in MiniMax-M2 that the demo and the benchmarks compare."""

from collections.abc import Callable
from typing import Any, Literal

import msgspec
import torch.distributed as dist
from msgspec import Struct

from hpu_tp.collectives.communicator import Communicator
from hpu_tp.collectives.stock import Stock
from hpu_tp.models.qk_factor import Peers
from hpu_tp.settings import QkNorm, Settings
from hpu_tp.tracing.groups import Call, intercept_collectives


class Variant(Struct, frozen=True):
    calls: Literal["stock", "unguarded", "off", "safe", "auto"]
    qk_norm: QkNorm
    layer_marks: bool = True

    def collectives(self, settings: Settings, group: dist.ProcessGroup | None = None) -> Peers:
        if self.calls == "stock" or self.calls == "unguarded":
            return Stock(group, mark=self.calls == "stock")
        plan = settings.plan if self.calls == "auto" else None
        return Communicator(group, msgspec.structs.replace(settings, mode=self.calls, qk_norm=self.qk_norm, plan=plan))


STOCK, STOCK_FUSED, UNGUARDED = "stock", "stock_fused", "unguarded"
SAFE_FUSED, SAFE_ADAPTIVE, AUTO_ADAPTIVE = "safe_fused", "safe_adaptive", "auto_adaptive"
VARIANTS = {
    STOCK: Variant("stock", "split"),
    "stock_no_layer_marks": Variant("stock", "split", layer_marks=False),
    STOCK_FUSED: Variant("stock", "fused"),
    UNGUARDED: Variant("unguarded", "replicated"),  # vllm-fork PR 2228.
    SAFE_FUSED: Variant("safe", "fused"),
    SAFE_ADAPTIVE: Variant("safe", "adaptive"),
    AUTO_ADAPTIVE: Variant("auto", "adaptive"),
}


def collectives_of(action: Callable[[], object]) -> int:
    """How many collectives reach a process group while `action` runs."""
    count = 0

    def counting(_call: Call, issue: Callable[[], Any]) -> Any:
        nonlocal count
        count += 1
        return issue()

    with intercept_collectives(counting):
        action()
    return count
