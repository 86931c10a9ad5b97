"""What an operator's schema says about it, and what a call returns, learnt from the CPU kernel on placeholders."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hpu_tp.emulator.memory import Geometry, Shape, on_host
from hpu_tp.emulator.tensors import LazyTensor
from hpu_tp.emulator.unsupported import NotEmulatedError

_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_UNDECLARED_WRITES = {"native_batch_norm": ("running_mean", "running_var")}
_LAYOUT_SENSITIVE = ("convolution", "pool", "upsample")
# In-place ops that the bridge makes out of place unless their target is an input of the graph.
_REWRITTEN = {"add_", "sub_", "mul_", "div_", "relu_", "leaky_relu_", "clamp_", "index_put_", "index_copy_"}
_WRAPS_INDICES = {"embedding", "index_select", "index_copy", "index_add", "index_reduce"}
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_CPU = torch.device("cpu")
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
        self.wraps_indices = self.name.rstrip("_") in _WRAPS_INDICES
        self.takes_masks = self.name in _MASKABLE
        self.has_dynamic_shape = torch.Tag.dynamic_output_shape in tags and not self.takes_masks
        self.reads_values = torch.Tag.data_dependent_output in tags

    def refusal(self, detail: str) -> NotEmulatedError:
        return NotEmulatedError(f"{self.qualified_name} {detail}")


class Slot(NamedTuple):
    """Stands for one of the call's tensors."""

    position: int


class Fresh(NamedTuple):
    """Stands for one of the call's new tensors."""

    position: int


class Signature:
    """A call without its tensors. Calling it with CPU tensors runs the operator and gives the new tensors."""

    def __init__(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], key: int) -> None:
        self.operator = operator
        self.key = key
        self.owners: list[str] = []
        names = operator.argument_names
        self._args = [self._without_tensors(value, name) for name, value in zip(names, args, strict=False)]
        self._kwargs = {name: self._without_tensors(value, name) for name, value in kwargs.items()}
        self._widens_fp8 = False
        training = dict(zip(names, args, strict=False)).get("training")
        written = {*operator.written, *(operator.written_in_training if training else ())}
        self.written = [position for position, name in enumerate(self.owners) if name in written]
        self.returned: Any = None
        self.results: list[Geometry] = []
        self.resized: dict[int, Shape] = {}
        self.falls_back = False

    def _without_tensors(self, value: Any, name: str) -> Any:
        if isinstance(value, torch.Tensor):
            self.owners.append(name)
            return Slot(len(self.owners) - 1)
        if isinstance(value, (list, tuple)):
            return [self._without_tensors(item, name) for item in value]
        if isinstance(value, torch.Generator):
            return None
        return _CPU if isinstance(value, torch.device) else value

    def __call__(self, tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        if self.written:  # A Gaudi reads an input that overlaps the target first, where a CPU kernel would refuse.
            target = tensors[self.written[0]].untyped_storage()
            tensors = [
                tensor.clone() if tensor.untyped_storage() is target and position not in self.written else tensor
                for position, tensor in enumerate(tensors)
            ]
        returned = self.run(tensors)
        return [leaf for leaf, role in zip(leaves(returned), leaves(self.returned), strict=True) if type(role) is Fresh]

    def run(self, tensors: list[torch.Tensor]) -> Any:
        if self.operator.wraps_indices:  # vllm-gaudi pads its indices with -1, so a Gaudi must accept that.
            table, indices, *rest = tensors
            rows = table.shape[0 if self.operator.name == "embedding" else self._args[1]] if table.dim() else 1
            tensors = [table, indices.where(indices >= 0, indices + rows), *rest]
        if self._widens_fp8:
            return self._run_widened(tensors)
        return self._run_as_is(tensors)

    def _run_as_is(self, tensors: list[torch.Tensor]) -> Any:
        kwargs = {name: fill(value, tensors) for name, value in self._kwargs.items()}
        return self.operator.overload._op(*fill(self._args, tensors), **kwargs)

    def _run_widened(self, tensors: list[torch.Tensor]) -> Any:
        """CPUs lack most fp8 kernels."""
        dtype = next(tensor.dtype for tensor in tensors if tensor.dtype in _FP8)
        wide = [tensor.float() if tensor.dtype in _FP8 else tensor for tensor in tensors]
        returned = self._run_as_is(wide)
        if self.written:
            return [tensors[position].copy_(wide[position]) for position in self.written][0]  # noqa: RUF015
        if isinstance(returned, torch.Tensor):
            return returned.to(dtype) if returned.is_floating_point() else returned
        return [result.to(dtype) if result.is_floating_point() else result for result in returned]

    def infer(self, operands: Sequence[LazyTensor]) -> None:
        with on_host(), torch.random.fork_rng(devices=[], device_type="cpu", enabled=self.operator.is_random):
            try:
                tensors, returned = self._try_placeholders(operands)
            except NotImplementedError as error:
                if not any(lazy.dtype in _FP8 for lazy in operands):
                    raise self.operator.refusal(f"with these arguments ({error})") from None
                self._widens_fp8 = True
                tensors, returned = self._try_placeholders(operands)
            self.describe(returned, tensors)
        self.falls_back = not self.written and any(result.dtype.is_complex for result in self.results)
        if returned is None and not self.written:  # No live tensor would need it, so it would never run.
            raise self.operator.refusal("(an op without a result)")
        if not self.operator.is_view:
            shapes = {position: tuple(tensors[position].shape) for position in self.written}
            self.resized = {position: shape for position, shape in shapes.items() if shape != operands[position].shape}

    def _try_placeholders(self, operands: Sequence[LazyTensor]) -> tuple[list[torch.Tensor], Any]:
        if self.operator.is_view:
            tensors = [_unwritten(lazy) for lazy in operands]
            return tensors, self.run(tensors)
        try:  # Zero is a valid index, and one a valid divisor or weight.
            tensors = [torch.zeros(lazy.shape, dtype=lazy.dtype) for lazy in operands]
            if self.operator.name == "repeat_interleave":  # The repeats must add up to the size that was promised.
                tensors[0][:1] = self._kwargs["output_size"]
            return tensors, self.run(tensors)
        except (RuntimeError, ZeroDivisionError):
            tensors = [torch.ones(lazy.shape, dtype=lazy.dtype) for lazy in operands]
            return tensors, self.run(tensors)

    def describe(self, returned: Any, tensors: list[torch.Tensor]) -> None:
        self.results = []
        self.returned = self._described(returned, tensors)

    def _described(self, value: Any, tensors: list[torch.Tensor]) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._described(item, tensors) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        if (
            value.layout is not torch.strided
            or value.is_quantized
            or value.is_nested
            or value.is_conj()
            or value.is_neg()
        ):
            raise self.operator.refusal("with a sparse, quantized, nested or conjugate result")
        if not self.operator.is_view:
            for position in self.written:
                if value is tensors[position]:
                    return Slot(position)
        self.results.append(Geometry.of(value))
        return Fresh(len(self.results) - 1)


def fill(template: Any, tensors: Sequence[torch.Tensor], fresh: Sequence[torch.Tensor] = ()) -> Any:
    kind = type(template)
    if kind is Fresh:
        return fresh[template.position]
    if kind is Slot:
        return tensors[template.position]
    return [fill(item, tensors, fresh) for item in template] if kind is list else template


def leaves(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def _unwritten(lazy: LazyTensor) -> torch.Tensor:
    data = torch.empty(lazy.root.shape, dtype=lazy.root.dtype)
    return data if lazy.geometry is None else lazy.geometry.within(data)
