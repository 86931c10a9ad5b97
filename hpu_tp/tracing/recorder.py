"""The torch hook that turns device ops and collectives into events. It adds no break and holds no tensor."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import DispatchKey, _pop_torch_dispatch_stack, _push_on_torch_dispatch_stack
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from hpu_tp import bridge
from hpu_tp.analysis import events as ev
from hpu_tp.analysis import ops
from hpu_tp.kinds import KINDS
from hpu_tp.tracing import functional, groups
from hpu_tp.tracing.identities import Identities
from hpu_tp.tracing.schemas import OpInfo, describe

MASKABLE = ("index", "index_put", "index_put_", "_index_put_impl_")
_COPIES = frozenset({"_to_copy", "copy_"})
_DECOMPOSED = DispatchKey.CompositeImplicitAutograd
_HIDDEN = ("matmul", "__matmul__", "__rmatmul__", "linalg_matmul", "softmax", "dropout")
_Ids = tuple[ev.TensorId, ...]
_GROUP_OF_STATE: dict[bridge.State, Any] = {
    bridge.State.ABSENT: "none",
    bridge.State.EAGER: "eager",
    bridge.State.LAZY: "direct",
    bridge.State.LAZY_COLLECTIVES: "lazy",
}


def current_stack() -> ev.Stack:
    return ev.Stack(
        group=_GROUP_OF_STATE[bridge.state()],
        bridge_version=bridge.version(),
        signal_from_graph=bridge.flag_is_on("PT_HPU_ENABLE_SFG"),
        output_permute=bridge.flag_is_on("PT_HPU_ENABLE_SYNAPSE_OUTPUT_PERMUTE", default=True),
        sums_fp16=bridge.sums_fp16(),
    )


def now() -> ev.Microseconds:
    return time.time_ns() // 1000


class Recorder(TorchDispatchMode):
    """Records the thread that made it, from now until `close`.

    With `sees_all`, it began before any tensor was made, so one that it doesn't know means a gap.
    """

    def __init__(
        self,
        sink: Callable[[ev.Event], None],
        locate: Callable[[], ev.At],
        form_of: Callable[[OpInfo, Any, Any], ev.FormId] = lambda info, args, kwargs: 0,
        sees_all: bool = False,
    ) -> None:
        super().__init__()
        self.before_op: Callable[[Any], None] | None = None  # It is given the op's arguments.
        self._form_of = form_of
        self._sees_all = sees_all
        self._unwaited: dict[ev.TensorId, list[ev.WorkId]] = {}  # Of functional collectives. Views share the list.
        self._sink = sink
        self._locate = locate
        self._tensors = Identities()
        self._works = Identities()
        self._issued = 0
        self._inside_collective = False
        self._thread = threading.get_ident()
        self._hooks = contextlib.ExitStack()
        self._hooks.enter_context(groups.intercept_collectives(self.record_collective))
        self._hooks.enter_context(groups.intercept_waits(self._record_wait))
        self.sees_ops = True
        self._modes = self._hooks.enter_context(contextlib.ExitStack())
        self._modes.enter_context(self)
        if self._needs_function_mode():
            self._modes.enter_context(_Functions(self))

    def _needs_function_mode(self) -> bool:
        return bridge.state() in (bridge.State.LAZY, bridge.State.LAZY_COLLECTIVES)

    def close(self) -> None:
        self._hooks.close()
        self._tensors.clear()
        self._works.clear()

    def ignore_ops(self) -> None:
        """From now on it records only collectives, and those without their tensors."""
        self.sees_ops = False
        self._modes.close()

    def is_listening(self) -> bool:
        return not self._inside_collective and threading.get_ident() == self._thread

    def emit(self, event: ev.Event) -> None:
        self.report_deaths()
        self._sink(event)

    def report_deaths(self) -> None:
        while self._tensors.died:
            self._sink(ev.Free(self._tensors.died.popleft()))
        while self._works.died:
            self._sink(ev.Release(self._works.died.popleft()))

    def identify(self, tensor: Tensor) -> ev.TensorId:
        number = self._tensors.find(tensor)
        if not number:
            number = self._tensors.add(tensor)
            is_weight = isinstance(tensor, torch.nn.Parameter)
            self.emit(ev.Unseen(number, tensor.dim() > 1 and not is_weight))
            if self._sees_all and not is_weight:
                self.emit(ev.Gap(ev.UNSEEN_RESULT, number, self._locate()))
        return number

    def find(self, tensor: Tensor | None) -> ev.TensorId:
        """0 if it has no number yet."""
        return self._tensors.find(tensor)

    def after_function(self, name: str, args: Any, kwargs: Any, result: Tensor) -> None:
        """For a result that no op was seen to make."""
        if name in _HIDDEN and all(result is not value for value in args):
            operands = [value for value in (*args, *kwargs.values()) if on_device(value)]
            if self.before_op is not None:
                self.before_op(operands)
            reads = tuple(map(self.identify, operands))
            info = OpInfo("matmul" if "matmul" in name else name, "compute", (), False)
            form = self._form_of(info, args, kwargs)
            self.emit(ev.Compute(info.name, reads, (), (), (self._tensors.add(result),), self._locate(), form))

    def after_setting_data(self, tensor: Tensor, source: Tensor) -> None:
        if on_device(source) and tensor is not source:
            same = self.identify(source)
            self.emit(ev.Alias(self._tensors.add(tensor), same))

    def dispatch(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        info = describe(op)
        name, effect = info.name, info.effect
        if types and any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # The subclass unwraps its tensors, and its own ops come back here.
        if effect == "none" or self._inside_collective:
            return op(*args, **kwargs)
        if effect == "group call":  # C++ has called the group, as DDP does, past the patch on it.
            self._record_missed_collective(groups.tensors_in(args))
            return op(*args, **kwargs)
        if self.before_op is not None:
            self.before_op(args)
        if effect == "composite":
            _push_on_torch_dispatch_stack(self)  # All that `with self` would change, since the mode is open already.
            try:
                return op._op_dk(_DECOMPOSED, *args, **kwargs)
            finally:
                _pop_torch_dispatch_stack(None)
        if effect == "collective":
            return self._record_functional(op, args, kwargs)
        if effect == "wait":
            return self._record_functional_wait(op, args[0])
        if effect == "read scalar" or name in _COPIES:
            self._record_host_read(info, args, kwargs)  # First, since the read may hang.
        result = op._op(*args, **kwargs)
        self._record_op(info, args, kwargs, result)
        return result

    __torch_dispatch__ = dispatch

    def _record_host_read(self, info: OpInfo, args: Any, kwargs: Any) -> None:
        if info.effect == "read scalar" and on_device(args[0]):
            self._record_sync("item", args[0])
        elif (source := _downloaded(info.name, args, kwargs)) is not None:
            self._record_sync("download" if source.is_contiguous() else "strided download", source)

    def _record_op(self, info: OpInfo, args: Any, kwargs: Any, result: Any) -> None:
        results = _device_tensors(result)
        if info.effect != "compute":
            for tensor in results:
                self._record_alias(info, args, tensor)
        elif not (info.name in _COPIES and self._record_transfer(info.name, args, kwargs, results)):
            reads, listed, writes = self._operands(info, args, kwargs)
            fresh = tuple([self._tensors.add(tensor) for tensor in results if not self.find(tensor)])
            if fresh or writes:
                name = _specific_name(info.name, args, kwargs, results)
                form = self._form_of(info, args, kwargs)
                if info.name in MASKABLE:
                    self._record_index_uploads(args[1])
                self.emit(ev.Compute(name, reads, listed, writes, fresh, self._locate(), form))

    def _record_index_uploads(self, indices: Any) -> None:
        for index in indices:
            if index is not None and index.is_cpu:
                self.emit(ev.Upload(0, True, self._locate()))

    def _record_alias(self, info: OpInfo, args: Any, tensor: Tensor) -> None:
        source = args[0]
        if info.effect == "view":
            parent = self.identify(source)
            number, whole = self._tensors.add(tensor), tensor.numel() == source.numel()
            form = self._form_of(info, args, {})
            self.emit(ev.View(number, parent, whole, self._locate(), form, tensor.is_contiguous()))
        elif info.effect == "same tensor" and tensor is not source:
            parent, number = self.identify(source), self._tensors.add(tensor)
            self.emit(ev.Alias(number, parent))
        else:
            if not self.find(tensor):
                self.emit(ev.Allocate(self._tensors.add(tensor)))
                if info.effect == "same tensor":  # All that torch shows of `torch.tensor(values, device=...)`.
                    self.emit(ev.Upload(self.find(tensor), True, self._locate()))
            return
        if parent in self._unwaited:
            self._unwaited[number] = self._unwaited[parent]

    def _operands(self, info: OpInfo, args: Any, kwargs: Any) -> tuple[_Ids, _Ids, _Ids]:
        """What the op reads, reads through a list, and writes."""
        reads: _Ids = ()
        listed: _Ids = ()
        writes: _Ids = ()
        for position, name, written in info.tensors:
            value = args[position] if position < len(args) else kwargs.get(name)
            for tensor in _device_tensors(value):
                if written:
                    writes += (self.identify(tensor),)
                elif tensor is value:
                    reads += (self.identify(tensor),)
                else:
                    listed += (self.identify(tensor),)
        return reads, listed, writes

    def _record_transfer(self, op: str, args: Any, kwargs: Any, results: list[Tensor]) -> bool:
        """Whether the op crosses between host and device. A download was recorded before it ran."""
        source = args[1] if op == "copy_" else args[0]
        if not results:
            return on_device(source)
        if on_device(source):
            return False
        non_blocking = kwargs.get("non_blocking", False)
        if op == "copy_":
            non_blocking = non_blocking or any(args[2:])
            self._record_sync("upload", args[0])
        else:
            self.emit(ev.Allocate(self._tensors.add(results[0])))
        self.emit(ev.Upload(self.identify(results[0]), not non_blocking, self._locate()))
        return True

    def _record_sync(self, cause: Any, tensor: Tensor) -> None:
        self.emit(ev.Sync(cause, self.identify(tensor), self._locate(), now()))

    def record_collective(self, call: groups.Call, issue: Callable[[], Any], at: ev.At = 0) -> Any:
        if not self.is_listening():
            if not self._inside_collective and torch._C._current_graph_task_id() != -1:  # Autograd's own thread.
                self._record_missed_collective(call.inputs)
            return issue()
        event = self._emit_collective(call, self._numbered(call.inputs), self._numbered(call.outputs), at)
        work = self._unrecorded(issue)
        if isinstance(work, dist.Work) and event.on_device:
            self._works.add(work, event.work)
        return work

    def _record_missed_collective(self, operands: list[Any]) -> None:
        if any(map(on_device, operands)):
            self.emit(ev.Gap("a collective in C++ or in a backward pass", 0, self._locate()))

    def _numbered(self, tensors: list[Tensor]) -> _Ids:
        return tuple(map(self.identify, filter(on_device, tensors))) if self.sees_ops else ()

    def _record_functional(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """torch makes the outputs in C++, and calls the group from there. The events come first, as it may hang."""
        call, makes = functional.call_of(op._schema.name, args, kwargs)
        inputs, outputs = self._numbered(call.inputs), self._numbered(call.outputs)
        sent = tuple(
            self._emit_clone(tensor, number) if makes == "clone" or (makes and not tensor.is_contiguous()) else number
            for tensor, number in zip(call.inputs, inputs, strict=False)
        )
        if makes:
            outputs = sent if makes == "clone" else tuple(self._tensors.reserve() for _ in inputs)
        if makes == "empty":
            for output in outputs:
                self.emit(ev.Allocate(output))
        event = self._emit_collective(call, sent, outputs)
        for temporary in set(sent).difference(inputs, outputs):
            self.emit(ev.Free(temporary))
        result = self._unrecorded(lambda: op(*args, **kwargs))
        for number, tensor in zip(outputs, groups.tensors_in(result), strict=False):
            if makes:
                self._tensors.add(tensor, number)
            self._unwaited.setdefault(number, []).append(event.work)
        return result

    def _emit_clone(self, tensor: Tensor, source: ev.TensorId) -> ev.TensorId:
        copy, form = self._tensors.reserve(), self._form_of(describe(torch.ops.aten.clone.default), (tensor,), {})
        self.emit(ev.Compute("clone", (source,), (), (), (copy,), self._locate(), form))
        return copy

    def _record_functional_wait(self, op: OpOverload, tensor: Tensor) -> Any:
        unwaited = self._unwaited.pop(self.find(tensor), [])
        works = list(unwaited)
        unwaited.clear()  # Its views share the list.
        for work in works:
            self.emit(ev.Wait(work, self._locate(), now()))
        result = self._unrecorded(lambda: op(tensor))
        for work in works:
            self.emit(ev.Release(work))
        return result

    def _unrecorded(self, action: Callable[[], Any]) -> Any:
        self._inside_collective = True
        try:
            return action()
        finally:
            self._inside_collective = False

    def _emit_collective(self, call: groups.Call, inputs: _Ids, outputs: _Ids, at: ev.At = 0) -> ev.Collective:
        self._issued += 1
        event = describe_collective(call, self._issued, at or self._locate(), inputs, outputs)
        self.emit(event)
        return event

    def _record_wait(self, work: dist.Work, wait: Callable[[], Any]) -> Any:
        number = self._works.find(work)
        if number and self.is_listening():
            self.emit(ev.Wait(number, self._locate(), now()))
        return wait()


class _Functions(TorchFunctionMode):
    """Sees what never reaches a dispatch mode.

    Outside `inference_mode`, the bridge runs a few ops straight from autograd. Assigning to `.data` is no op at all.
    """

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if type(result) is Tensor:
            if not self._recorder.find(result) and on_device(result):
                self._recorder.after_function(getattr(function, "__name__", ""), args, kwargs, result)
        elif result is None and getattr(function, "__self__", None) is Tensor.data:
            self._recorder.after_setting_data(*args)
        return result


def describe_collective(
    call: groups.Call, work: ev.WorkId, at: ev.At, inputs: _Ids = (), outputs: _Ids = ()
) -> ev.Collective:
    first = next(iter(call.inputs + call.outputs), None)
    return ev.Collective(
        kind=call.kind,
        work=work,
        group=call.group.group_name,
        ranks=tuple(dist.get_process_group_ranks(call.group)),
        on_device="hccl" in dist.get_backend(call.group) if first is None else on_device(first),
        inputs=inputs,
        outputs=outputs,
        shape=() if first is None else tuple(first.shape),
        dtype="" if first is None else str(first.dtype).removeprefix("torch."),
        nbytes=0 if first is None else first.numel() * first.element_size(),
        sums=KINDS[call.kind].reduces and _sums(call.arguments),
        at=at,
        time=now(),
    )


def on_device(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu and not value.is_meta


def _device_tensors(value: Any) -> list[Tensor]:
    return [value] if on_device(value) else list(filter(on_device, groups.tensors_in(value)))


def _downloaded(op: str, args: Any, kwargs: Any) -> Tensor | None:
    if op == "copy_" and on_device(args[1]) and not on_device(args[0]):
        return args[1]
    to_host = op == "_to_copy" and kwargs.get("device") is not None and kwargs["device"].type == "cpu"
    return args[0] if to_host and on_device(args[0]) else None


def _sums(arguments: tuple[Any, ...]) -> bool:
    if len(arguments) > 1 and isinstance(arguments[1], str):  # A functional collective names its reduction.
        return arguments[1] == "sum"
    return all(options.reduceOp == dist.ReduceOp.SUM for options in arguments if hasattr(options, "reduceOp"))


def _specific_name(op: str, args: Any, kwargs: Any, results: list[Tensor]) -> str:
    if op == "repeat_interleave" and kwargs.get("output_size") is None:
        return ops.UNSIZED_REPEAT
    if op == "_to_copy" and results[0].dtype != args[0].dtype:
        widens = args[0].is_floating_point() and results[0].element_size() > args[0].element_size()
        return ops.UPCAST if widens else ops.CAST
    if op in MASKABLE and any(index is not None and index.dtype is torch.bool for index in args[1]):
        return ops.MASK_INDEX if op == "index" else ops.MASK_WRITE
    return op
