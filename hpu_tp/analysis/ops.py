"""What the analyzer must know about an op beyond its schema."""

import functools
import re

# The recorder gives these names to calls whose kind shows only in their arguments.
UPCAST = "cast (wider)"
CAST = "cast"
MASK_INDEX = "index (mask)"
MASK_WRITE = "index_put (mask)"
UNSIZED_REPEAT = "repeat_interleave (no output_size)"

MATMULS = {"mm", "bmm", "addmm", "baddbmm", "matmul", "linear", "embedding"}
"""Their results have the plain layout, whatever they read."""
IDENTITIES = {"clone", "_to_copy", "alias_copy", "lift_fresh_copy"}
"""They compute nothing, so the compiler may alias the result with the input."""
DATA_DEPENDENT = {"nonzero", "masked_select", "_unique", "_unique2", "unique_dim", MASK_INDEX, UNSIZED_REPEAT}
"""The host must read a count to know the result's shape."""
_LAYOUT_SENSITIVE = re.compile(r"conv(olution|\dd|_)|pool|batch_norm|instance_norm|group_norm|upsample|grid_sampler")


@functools.cache
def is_layout_sensitive(op: str) -> bool:
    """The compiler puts transposes around such an op, and may leave the last one undone."""
    return _LAYOUT_SENSITIVE.search(op) is not None


def is_custom(op: str) -> bool:
    """`op` is an aten name such as "add_", or "namespace::name" for any other."""
    return "::" in op and not is_layout_sensitive(op)
