"""torch's functional collectives, which reach a Gaudi's process group from C++, past any patch of it."""

from typing import Any, Literal

import torch.distributed as dist
from torch._ops import OpOverload

from hpu_tp import kinds
from hpu_tp.tracing.groups import Call

Makes = Literal["clone", "empty", ""]

# The kind, and what the op makes for each output. The others write to their input, or to `out`.
_OPS: dict[str, tuple[str, Makes]] = {
    "all_reduce": (kinds.ALL_REDUCE, "clone"),
    "all_reduce_": (kinds.ALL_REDUCE, ""),
    "all_reduce_coalesced": (kinds.ALL_REDUCE, "clone"),
    "all_reduce_coalesced_": (kinds.ALL_REDUCE, ""),
    "all_gather_into_tensor": (kinds.ALL_GATHER, "empty"),
    "all_gather_into_tensor_out": (kinds.ALL_GATHER, ""),
    "all_gather_into_tensor_coalesced": (kinds.ALL_GATHER, "empty"),
    "reduce_scatter_tensor": (kinds.REDUCE_SCATTER, "empty"),
    "reduce_scatter_tensor_out": (kinds.REDUCE_SCATTER, ""),
    "reduce_scatter_tensor_coalesced": (kinds.REDUCE_SCATTER, "empty"),
    "all_to_all_single": (kinds.ALL_TO_ALL, "empty"),
    "broadcast": (kinds.BROADCAST, "clone"),
    "broadcast_": (kinds.BROADCAST, ""),
}
OPS = {f"_c10d_functional::{name}": facts for name, facts in _OPS.items()}


def call_of(op: OpOverload, args: Any, kwargs: Any) -> tuple[Call, Makes]:
    kind, makes = OPS[op._schema.name]
    inputs = list(args[0]) if isinstance(args[0], list | tuple) else [args[0]]
    outputs = [] if makes else [kwargs["out"]] if "out" in kwargs else inputs
    group = args[-1]
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    return Call(kind, group, inputs, outputs, args), makes
