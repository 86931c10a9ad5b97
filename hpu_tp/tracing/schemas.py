"""Reads from an op's schema which arguments it reads, writes and aliases."""

import enum
import functools
from dataclasses import dataclass

import torch
from torch._C import DispatchKey, _dispatch_has_kernel_for_dispatch_key
from torch._ops import OpOverload

from hpu_tp.tracing import functional


class Effect(enum.Enum):
    COMPUTE = enum.auto()
    VIEW = enum.auto()
    SAME_TENSOR = enum.auto()
    ALLOCATE = enum.auto()
    READ_SCALAR = enum.auto()
    COMPOSITE = enum.auto()  # Only its parts show whether it copies or aliases.
    GROUP_CALL = enum.auto()
    FUNCTIONAL_COLLECTIVE = enum.auto()
    FUNCTIONAL_WAIT = enum.auto()
    NONE = enum.auto()


Argument = tuple[int, str, bool]
"""Its position, its name, and whether it is written."""


@dataclass(frozen=True, slots=True)
class OpInfo:
    name: str
    effect: Effect
    tensors: tuple[Argument, ...]
    elementwise: bool


# Where the bridge, or the meaning of an op, departs from what the schema declares.
_EFFECTS = {
    Effect.SAME_TENSOR: ("detach", "lift_fresh"),
    Effect.VIEW: ("_unsafe_view",),
    Effect.ALLOCATE: ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    Effect.READ_SCALAR: ("_local_scalar_dense", "equal", "allclose"),
    Effect.COMPUTE: ("matmul", "linear"),
    Effect.NONE: ("detach_", "record_stream", "_c10d_functional::_wrap_tensor_autograd"),
    Effect.FUNCTIONAL_COLLECTIVE: tuple(functional.OPS),
    Effect.FUNCTIONAL_WAIT: ("_c10d_functional::wait_tensor",),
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
        return Effect.GROUP_CALL
    if op.namespace in ("prim", "profiler"):
        return Effect.NONE
    for effect, names in _EFFECTS.items():
        if name in names:
            return effect
    if _is_composite(op):
        return Effect.COMPOSITE
    aliases = any(result.alias_info and not result.alias_info.is_write for result in op._schema.returns)
    return Effect.VIEW if aliases else Effect.COMPUTE


def _is_composite(op: OpOverload) -> bool:
    name = op.name()
    if not torch._C._dispatch_has_kernel(name):
        return False
    return _dispatch_has_kernel_for_dispatch_key(name, DispatchKey.CompositeImplicitAutograd) and not any(
        _dispatch_has_kernel_for_dispatch_key(name, key) for key in (DispatchKey.HPU, DispatchKey.AutogradHPU)
    )
