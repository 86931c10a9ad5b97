"""The torch hook that turns device ops and collectives into events. It adds no break and holds no tensor."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from hpu_tp import bridge
from hpu_tp.analysis import events as ev
from hpu_tp.analysis import ops
from hpu_tp.tracing import groups
from hpu_tp.tracing.identities import Identities
from hpu_tp.tracing.schemas import Effect, OpInfo, describe

_MASKABLE = ("index", "index_put", "index_put_", "_index_put_impl_")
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
    """Records the thread that made it, from now until `close`."""

    def __init__(self, sink: Callable[[ev.Event], None], locate: Callable[[], ev.At]) -> None:
        super().__init__()
        self._sink = sink
        self._locate = locate
        self._tensors = Identities()
        self._works = Identities()
        self._issued = 0
        self._inside_collective = False
        self._thread = threading.get_ident()
        self._hooks = contextlib.ExitStack()
        self._hooks.enter_context(groups.intercept_collectives(self._record_collective))
        self._hooks.enter_context(groups.intercept_waits(self._record_wait))
        self._hooks.enter_context(self)

    def close(self) -> None:
        self._hooks.close()
        self._tensors.clear()
        self._works.clear()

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

    def identify(self, tensor: torch.Tensor) -> ev.TensorId:
        number = self._tensors.find(tensor)
        if number is None:
            number = self._tensors.add(tensor)
            self.emit(ev.Unseen(number, tensor.dim() > 1 and not isinstance(tensor, torch.nn.Parameter)))
        return number

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        info = describe(op)
        if info.effect is Effect.NONE or self._inside_collective:
            return op(*args, **kwargs)
        if info.effect is Effect.COMPOSITE:
            with self:
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if info.effect is Effect.READ_SCALAR and _on_device(args[0]):
            self._record_sync("item", args[0])  # First, since the read may hang.
        elif (source := _downloaded(info.name, args, kwargs)) is not None:
            self._record_sync("download" if source.is_contiguous() else "strided download", source)
        result = op(*args, **kwargs)
        results = [
            tensor for tensor in (result if isinstance(result, tuple | list) else (result,)) if _on_device(tensor)
        ]
        if info.effect is Effect.COMPUTE:
            self._record_compute(info, args, kwargs, results)
        else:
            for tensor in results:
                self._record_alias(info, args[0], tensor)
        return result

    def _record_alias(self, info: OpInfo, source: Any, tensor: torch.Tensor) -> None:
        if info.effect is Effect.VIEW:
            parent, whole = self.identify(source), tensor.numel() == source.numel()
            self.emit(ev.View(self._tensors.add(tensor), parent, whole, self._locate()))
        elif info.effect is Effect.SAME_TENSOR and tensor is not source:
            self._tensors.add(tensor, self.identify(source))
        elif self._tensors.find(tensor) is None:
            self.emit(ev.Allocate(self._tensors.add(tensor)))

    def _record_compute(self, info: OpInfo, args: Any, kwargs: Any, results: list[torch.Tensor]) -> None:
        if info.name in ("_to_copy", "copy_") and self._record_transfer(info.name, args, results):
            return
        reads: list[ev.TensorId] = []
        listed: list[ev.TensorId] = []
        writes: list[ev.TensorId] = []
        for position, name, written in info.tensors:
            value = args[position] if position < len(args) else kwargs.get(name)
            if isinstance(value, tuple | list):
                (writes if written else listed).extend(self.identify(item) for item in value if _on_device(item))
            elif _on_device(value):
                (writes if written else reads).append(self.identify(value))
        fresh = tuple([self._tensors.add(tensor) for tensor in results if self._tensors.find(tensor) is None])
        if fresh or writes:
            name = _specific_name(info.name, args, results)
            self.emit(ev.Compute(name, tuple(reads), tuple(listed), tuple(writes), fresh, self._locate()))

    def _record_transfer(self, op: str, args: Any, results: list[torch.Tensor]) -> bool:
        source = args[1] if op == "copy_" else args[0]
        if _on_device(source) == bool(results):
            return False
        if results and op == "copy_":
            self._record_sync("upload", args[0])
        elif results:
            self.emit(ev.Allocate(self._tensors.add(results[0])))
        return True

    def _record_sync(self, cause: Any, tensor: torch.Tensor) -> None:
        self.emit(ev.Sync(cause, self.identify(tensor), self._locate(), now()))

    def _record_collective(self, call: groups.Call, issue: Callable[[], Any]) -> Any:
        if not self.is_listening():
            return issue()
        self._issued += 1
        event = self._describe_collective(call)
        self.emit(event)
        self._inside_collective = True
        try:
            work = issue()
        finally:
            self._inside_collective = False
        if work is not None and event.on_device:
            self._works.add(work, event.work)
        return work

    def _describe_collective(self, call: groups.Call) -> ev.Collective:
        first = next(iter(call.inputs + call.outputs), None)
        on_device = "hccl" in dist.get_backend(call.group) if first is None else _on_device(first)
        return ev.Collective(
            kind=call.kind,
            work=self._issued,
            group=call.group.group_name,
            ranks=tuple(dist.get_process_group_ranks(call.group)),
            on_device=on_device,
            inputs=tuple(self.identify(tensor) for tensor in call.inputs if on_device),
            outputs=tuple(self.identify(tensor) for tensor in call.outputs if on_device),
            shape=() if first is None else tuple(first.shape),
            dtype="" if first is None else str(first.dtype).removeprefix("torch."),
            nbytes=0 if first is None else first.numel() * first.element_size(),
            sums="reduce" in call.kind and _sums(call.arguments),
            at=self._locate(),
            time=now(),
        )

    def _record_wait(self, work: dist.Work) -> None:
        number = self._works.find(work)
        if number is not None and self.is_listening():
            self.emit(ev.Wait(number, self._locate(), now()))


def _on_device(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_cpu and not value.is_meta


def _downloaded(op: str, args: Any, kwargs: Any) -> torch.Tensor | None:
    if op == "copy_" and _on_device(args[1]) and not _on_device(args[0]):
        return args[1]
    to_host = op == "_to_copy" and kwargs.get("device") is not None and kwargs["device"].type == "cpu"
    return args[0] if to_host and _on_device(args[0]) else None


def _sums(arguments: tuple[Any, ...]) -> bool:
    return all(options.reduceOp == dist.ReduceOp.SUM for options in arguments if hasattr(options, "reduceOp"))


def _specific_name(op: str, args: Any, results: list[torch.Tensor]) -> str:
    if op == "_to_copy" and results[0].dtype != args[0].dtype:
        widens = args[0].is_floating_point() and results[0].element_size() > args[0].element_size()
        return ops.UPCAST if widens else ops.CAST
    if op in _MASKABLE and any(index is not None and index.dtype is torch.bool for index in args[1]):
        return ops.MASK_INDEX if op == "index" else ops.MASK_WRITE
    return op
