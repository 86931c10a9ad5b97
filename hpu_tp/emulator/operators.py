"""The kernel behind every ordinary operator: it guards the operands, then records a node or makes a view."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from hpu_tp.emulator import COUNTS, copies, rng
from hpu_tp.emulator.compiling import hidden_from_dynamo
from hpu_tp.emulator.device import DEVICE
from hpu_tp.emulator.memory import DeviceBuffer, on_host
from hpu_tp.emulator.nodes import ComputeNode
from hpu_tp.emulator.signatures import Operator, Signature, fill
from hpu_tp.emulator.tensors import LazyTensor, allocate, handle_for, lazy_of, repoint

_MAX_SIGNATURES = 4096  # Scalars are part of a signature, and may differ at every step.
_signatures: dict[tuple[Any, ...], Signature] = {}
_operator = functools.cache(Operator)


class OperatorCall:
    """The tensors of one call, and a key that is equal for calls that differ only in their tensors' values."""

    def __init__(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.tensors: list[torch.Tensor] = []
        self.operands: list[LazyTensor] = []
        self.on_host: list[int] = []
        self.generator: torch.Generator | None = None
        self.key: list[Any] = [name, torch.get_default_dtype()]
        self._scan(args)
        if kwargs:
            self.key.extend(kwargs)
            self._scan(kwargs.values())

    def _scan(self, values: Iterable[Any]) -> None:
        key = self.key
        for value in values:
            kind = type(value)
            if kind is int:
                key.append(value)
            elif isinstance(value, torch.Tensor):
                if value.is_cpu:
                    self.on_host.append(len(self.tensors))
                    lazy = copies.from_host(value)
                else:
                    lazy = lazy_of(value)
                self.tensors.append(value)
                self.operands.append(lazy)
                key.append((lazy.geometry, lazy.base.shape) if lazy.base else (lazy.shape, lazy.dtype))
            elif kind is list or kind is tuple:
                key.append("[")
                self._scan(value)
                key.append("]")
            elif kind is float:
                key.append(value.hex())  # -0.0 equals 0.0, and NaN equals nothing.
            elif isinstance(value, torch._C.Generator):
                self.generator = value
                key.append(None)
            else:
                key.append((kind, value))


@hidden_from_dynamo
def dispatch(name: str, /, *args: Any, **kwargs: Any) -> Any:
    call = OperatorCall(name, args, kwargs)
    key = tuple(call.key)
    signature = _signatures.get(key)
    if signature is None:
        operator = _operator(name)
        signature = Signature(operator, args, kwargs, _recipe_key(operator, key))
        if _depends_on_values(signature, call):
            return _run_now(signature, call)
        signature.infer(call.operands)
        if len(_signatures) >= _MAX_SIGNATURES:
            _signatures.clear()
        _signatures[key] = signature
    if signature.falls_back:
        return _run_on_host(signature, call)
    if call.on_host:
        _accept_host_operands(signature, call)
    if DEVICE.flags.lazy_collectives:
        _guard(signature, call.operands)
    returned = _make_views(signature, call) if signature.operator.is_view else _record(signature, call)
    DEVICE.finish_op()
    return returned


def _recipe_key(operator: Operator, key: tuple[Any, ...]) -> int:
    """The bridge passes the scalars of elementwise ops as inputs, so their values don't pick the recipe."""
    if operator.is_elementwise:
        return hash((key[0], *(part for part in key if type(part) not in (int, str))))
    return hash(key)


def _accept_host_operands(signature: Signature, call: OperatorCall) -> None:
    """The lazy bridge uploads any input that is on the host. Eager mode takes only indices and scalars from there."""
    operator = signature.operator
    for position in call.on_host:
        is_scalar, is_index = not call.operands[position].shape, signature.owners[position] in operator.optional_lists
        if position in signature.written or not (is_scalar or is_index or DEVICE.flags.lazy_mode):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, hpu:0 and cpu! "
                f"(argument {signature.owners[position]} of {operator.qualified_name})"
            )
        if not is_scalar:
            copies.count_upload(non_blocking=not is_index)


def _guard(signature: Signature, operands: list[LazyTensor]) -> None:
    """Steps for a flagged operand, except where the bridge's accumulation thread leaves a hole."""
    operator = signature.operator
    for position, lazy in enumerate(operands):
        if not (lazy.flagged or (lazy.parent is not None and lazy.has_flagged_ancestor())):
            continue
        owner = signature.owners[position]
        unseen = (
            owner in operator.optional_lists
            or (owner in operator.lists and not lazy.flagged)
            or (operator.name == "scatter_add_" and owner != "self")
        )
        if not (unseen and DEVICE.flags.accumulation_thread):
            DEVICE.step()


def _make_views(signature: Signature, call: OperatorCall) -> Any:
    source, tensor = call.operands[0], call.tensors[0]
    views = [source.view(geometry) for geometry in signature.results]
    if signature.operator.changes_metadata:
        repoint(tensor, views[0])
        return tensor
    with torch._C._InferenceMode(tensor.is_inference()):  # A view is an inference tensor exactly if its base is.
        return fill(signature.returned, (), [handle_for(view) for view in views])


def _record(signature: Signature, call: OperatorCall) -> Any:
    operator, operands = signature.operator, call.operands
    for position, shape in signature.resized.items():
        DEVICE.step()
        operands[position] = allocate(shape, operands[position].dtype)
        repoint(call.tensors[position], operands[position])
    if operator.is_rewritten and _is_intermediate_in_transit(operands[0]):
        copies.rewrite_out_of_place(operands[0])
    results = [LazyTensor(DeviceBuffer(result.shape, result.dtype)) for result in signature.results]
    if _may_be_permuted(operator, operands):
        for result in results:
            result.buffer.permuted = len(result.shape) >= 3
    kernel = rng.seeded(signature, call.generator) if operator.is_random else signature
    DEVICE.add(
        ComputeNode(signature.key, kernel, operator.qualified_name),
        operands,
        [operands[position] for position in signature.written],
        results,
    )
    return _as_returned(signature, call, results)


def _as_returned(signature: Signature, call: OperatorCall, results: list[LazyTensor]) -> Any:
    returned = fill(signature.returned, call.tensors, [handle_for(result) for result in results])
    return tuple(returned) if len(signature.operator.overload._schema.returns) > 1 else returned


def _is_intermediate_in_transit(lazy: LazyTensor) -> bool:
    return lazy.base is None and lazy.buffer.sent == lazy.buffer.born == DEVICE.step_number and not lazy.flagged


def _may_be_permuted(operator: Operator, operands: list[LazyTensor]) -> bool:
    if operator.is_layout_sensitive:
        return DEVICE.flags.output_permute
    return operator.is_elementwise and any((lazy.base or lazy).buffer.permuted for lazy in operands)


def _depends_on_values(signature: Signature, call: OperatorCall) -> bool:
    operator = signature.operator
    if operator.takes_masks:
        indices = zip(signature.owners, call.operands, strict=True)
        return any(owner == "indices" and lazy.dtype in (torch.bool, torch.uint8) for owner, lazy in indices)
    if operator.name == "repeat_interleave" and "output_size" in call.key:
        return False
    return operator.has_dynamic_shape or operator.reads_values


def _run_now(signature: Signature, call: OperatorCall) -> Any:
    """The host needs a value from the device: a result's size, or the result itself."""
    operator, operands = signature.operator, call.operands
    _accept_host_operands(signature, call)
    _guard(signature, operands)
    if signature.written and not operator.takes_masks:
        raise operator.refusal("with an out= argument")
    if operator.name.endswith(("index_put", "index_put_", "index_put_impl_")):
        return _put_by_mask(signature, call)
    if DEVICE.dry_run and not operator.reads_values:
        raise operator.refusal("in a dry run, where the shape of its result is unknown,")
    returned: list[Any] = []

    def kernel(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        returned[:] = [signature.run(tensors)]
        return []

    _launch_with(ComputeNode(signature.key, kernel, operator.qualified_name), operands)
    with on_host():
        if not returned:  # Nothing ran, so the host reads whatever is in memory.
            kernel([copies.peek(lazy) for lazy in operands])
        signature.describe(returned[0], [])
    if operator.reads_values:
        return signature.returned
    DEVICE.start_stage_submission()
    values = returned[0] if isinstance(returned[0], (list, tuple)) else returned
    return _as_returned(signature, call, [copies.from_host(value) for value in values])


def _run_on_host(signature: Signature, call: OperatorCall) -> Any:
    """A Gaudi has no complex numbers. The bridge computes them on the CPU, and leaves them there."""
    COUNTS["blocking_reads"] += len(call.operands) - len(call.on_host)
    tensors = [copies.download(lazy) for lazy in call.operands]
    with on_host(torch.is_inference_mode_enabled()):
        return signature.run([tensor.clone() for tensor in tensors])


def _launch_with(node: ComputeNode, operands: list[LazyTensor]) -> None:
    size = allocate((), torch.int32)  # Stands for what the host reads, and keeps the node live.
    DEVICE.add(node, operands, results=[size])
    DEVICE.step()


def _put_by_mask(signature: Signature, call: OperatorCall) -> Any:
    """The bridge steps, turns the mask into indices with `nonzero`, and leaves the write itself pending."""
    DEVICE.step()
    _launch_with(ComputeNode(hash(("nonzero", signature.key)), lambda tensors: []), call.operands)
    DEVICE.start_stage_submission()
    with on_host():
        target = torch.empty(call.operands[0].shape, dtype=call.operands[0].dtype)
        signature.describe(target, [target])
    returned = _record(signature, call)
    DEVICE.finish_op()
    return returned
