"""Reads from an op's schema which arguments it reads, writes and aliases."""

import functools
from dataclasses import dataclass
from typing import Literal

import torch
from torch._C import DispatchKey, _dispatch_has_kernel_for_dispatch_key
from torch._ops import OpOverload

from hpu_tp.tracing import functional

Effect = Literal[
    "compute", "view", "same tensor", "allocate", "read scalar", "composite", "group call", "collective", "wait", "none"
]
"""Only its parts show whether a composite op copies or aliases. "collective" and "wait" are the functional ones."""

Argument = tuple[int, str, bool]
"""Its position, its name, and whether it is written."""


@dataclass(frozen=True, slots=True)
class OpInfo:
    name: str
    effect: Effect
    tensors: tuple[Argument, ...]
    elementwise: bool


# Where the bridge, or the meaning of an op, departs from what the schema declares.
_EFFECTS: dict[Effect, tuple[str, ...]] = {
    "same tensor": ("detach", "lift_fresh"),
    "view": ("_unsafe_view",),
    "allocate": ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    "read scalar": ("_local_scalar_dense", "equal", "allclose"),
    "compute": ("matmul", "linear"),
    "none": ("detach_", "record_stream", "_c10d_functional::_wrap_tensor_autograd"),
    "collective": tuple(functional.OPS),
    "wait": ("_c10d_functional::wait_tensor",),
}


@functools.cache
def describe(op: OpOverload) -> OpInfo:
    schema = op._schema
    name = schema.name.removeprefix("aten::")
    tensors = tuple(
        (position, argument.name, bool(argument.alias_info and argument.alias_info.is_write))
        for position, argument in enumerate(schema.arguments)
        if "Tensor" in str(argument.type)
    )
    return OpInfo(name, _effect(op, name), tensors, torch.Tag.pointwise in op.tags)


def _effect(op: OpOverload, name: str) -> Effect:
    if op.namespace == "c10d":
        return "group call"
    if op.namespace in ("prim", "profiler"):
        return "none"
    for effect, names in _EFFECTS.items():
        if name in names:
            return effect
    if _is_composite(op):
        return "composite"
    aliases = any(result.alias_info and not result.alias_info.is_write for result in op._schema.returns)
    return "view" if aliases else "compute"


def _is_composite(op: OpOverload) -> bool:
    name = op.name()
    if not torch._C._dispatch_has_kernel(name):
        return False
    return _dispatch_has_kernel_for_dispatch_key(name, DispatchKey.CompositeImplicitAutograd) and not any(
        _dispatch_has_kernel_for_dispatch_key(name, key) for key in (DispatchKey.HPU, DispatchKey.AutogradHPU)
    )
