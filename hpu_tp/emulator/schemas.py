"""What an operator's schema and tags say about it."""

import torch

from hpu_tp.emulator.unsupported import NotEmulatedError

_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_UNDECLARED_WRITES = {"native_batch_norm": ("running_mean", "running_var")}
_LAYOUT_SENSITIVE = ("convolution", "pool", "upsample")
# In-place ops that the bridge makes out of place unless their target is an input of the graph.
_REWRITTEN = {"add_", "sub_", "mul_", "div_", "relu_", "leaky_relu_", "clamp_", "index_put_", "index_copy_"}
_WRAPS_INDICES = {"embedding", "index_select", "index_copy", "index_add", "index_reduce"}
_MASKABLE = {"index", "index_put", "index_put_", "_index_put_impl_"}


class Operator:
    def __init__(self, qualified_name: str) -> None:
        namespace, _, full_name = qualified_name.partition("::")
        self.name, _, overload = full_name.partition(".")
        self.qualified_name = qualified_name
        self.overload = getattr(getattr(getattr(torch.ops, namespace), self.name), overload or "default")
        arguments, tags = self.overload._schema.arguments, self.overload.tags
        self.argument_names = [argument.name for argument in arguments]
        self.written = {
            argument.name for argument in arguments if argument.alias_info is not None and argument.alias_info.is_write
        }
        self.written_in_training = _UNDECLARED_WRITES.get(self.name, ())
        self.lists = {argument.name for argument in arguments if str(argument.type) == "List[Tensor]"}
        self.optional_lists = {
            argument.name for argument in arguments if str(argument.type) == "List[Optional[Tensor]]"
        }
        self.changes_metadata = torch.Tag.inplace_view in tags
        self.is_view = self.overload.is_view or self.name in _UNDECLARED_VIEWS or self.changes_metadata
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.is_elementwise = torch.Tag.pointwise in tags or self.name == "_to_copy"
        self.is_layout_sensitive = any(word in self.name for word in _LAYOUT_SENSITIVE)
        self.is_rewritten = self.name in _REWRITTEN
        self.ends_in_step = self.name.startswith("rrelu_with_noise") and not self.name.endswith("backward")
        self.wraps_indices = self.name.rstrip("_") in _WRAPS_INDICES
        self.takes_masks = self.name in _MASKABLE
        self.has_dynamic_shape = torch.Tag.dynamic_output_shape in tags and not self.takes_masks
        self.reads_values = torch.Tag.data_dependent_output in tags

    def refusal(self, detail: str) -> NotEmulatedError:
        return NotEmulatedError(f"{self.qualified_name} {detail}")
