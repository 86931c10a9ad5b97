"""What the analyzer must know about an op beyond its schema."""

import enum
import functools
import re

# The recorder gives these names to calls whose kind shows only in their arguments.
UPCAST = "cast (wider)"
CAST = "cast"
MASK_INDEX = "index (mask)"
MASK_WRITE = "index_put (mask)"
UNSIZED_REPEAT = "repeat_interleave (no output_size)"


class OpKind(enum.Enum):
    PLAIN = enum.auto()
    LAYOUT_SENSITIVE = enum.auto()  # The compiler puts transposes around it, and may leave the last one undone.
    MATMUL = enum.auto()  # Its result has the plain layout, whatever it read.
    IDENTITY = enum.auto()  # No computation, so the compiler may alias the result with the input.
    CUSTOM = enum.auto()
    DATA_DEPENDENT = enum.auto()  # The host must read a count to know the result's shape.


_LAYOUT_SENSITIVE = re.compile(r"conv(olution|\dd|_)|pool|batch_norm|instance_norm|group_norm|upsample|grid_sampler")
_KINDS = {
    OpKind.MATMUL: ("mm", "bmm", "addmm", "baddbmm", "matmul", "linear", "embedding"),
    OpKind.IDENTITY: ("clone", "_to_copy", "alias_copy", "lift_fresh_copy"),
    OpKind.DATA_DEPENDENT: (
        "nonzero",
        "masked_select",
        "_unique",
        "_unique2",
        "unique_dim",
        MASK_INDEX,
        UNSIZED_REPEAT,
    ),
}


@functools.cache
def kind_of(op: str) -> OpKind:
    """`op` is an aten name such as "add_", or "namespace::name" for any other."""
    if _LAYOUT_SENSITIVE.search(op):
        return OpKind.LAYOUT_SENSITIVE
    if "::" in op:
        return OpKind.CUSTOM
    return next((kind for kind, names in _KINDS.items() if op in names), OpKind.PLAIN)
