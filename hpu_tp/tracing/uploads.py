"""Sees the uploads of a compiled program, where the recorder of all ops would keep Dynamo from compiling."""

from collections.abc import Callable, Iterator
from typing import Any

from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from hpu_tp.tracing.recorder import MASKABLE, on_device
from hpu_tp.tracing.schemas import describe

CAN_WATCH = hasattr(TorchDispatchMode, "ignore_compile_internals")  # torch 2.7 lacks it.


class UploadWatcher(TorchDispatchMode):
    """Calls `report(blocking)` for each upload."""

    supports_higher_order_operators = True

    def __init__(self, report: Callable[[bool], None]) -> None:
        super().__init__()
        self._report = report

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if isinstance(op, OpOverload) and on_device(result):
            for blocking in _uploads(op, args, kwargs):
                self._report(blocking)
        return result


def _uploads(op: OpOverload, args: Any, kwargs: Any) -> Iterator[bool]:
    name = describe(op).name
    if name == "lift_fresh":  # All that torch shows of `torch.tensor(values, device=...)`.
        yield True
    elif name in MASKABLE:
        yield from (True for index in args[1] if index is not None and index.is_cpu)
    elif name in ("to", "_to_copy", "type_as", "copy_"):
        source = args[1] if name == "copy_" else args[0]
        if not on_device(source):
            given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
            yield not given.get("non_blocking")
