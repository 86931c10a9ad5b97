"""Describes calls without their values, so that the analyzer can tell what made one miss a cache."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from hpu_tp.analysis import events as ev
from hpu_tp.tracing.schemas import OpInfo

_SCALAR = "scalar"


class Forms:
    """Numbers each distinct form, and announces it to `sink` the first time. Number 0 is "unknown"."""

    def __init__(self, sink: Callable[[ev.Event], None]) -> None:
        self._sink = sink
        self._numbers: dict[Hashable, ev.FormId] = {}
        self.number(())

    def number(self, parts: tuple[Any, ...]) -> ev.FormId:
        if parts not in self._numbers:
            self._numbers[parts] = len(self._numbers)
            self._sink(ev.Form(tuple(map(_text, parts))))
        return self._numbers[parts]

    def of_op(self, info: OpInfo, args: Any, kwargs: Any) -> ev.FormId:
        return self.number((info.name, *_parts((*args, *kwargs.values()), info.elementwise)))


def _parts(values: Iterable[Any], elementwise: bool) -> list[Hashable]:
    parts: list[Hashable] = []
    for value in values:
        if isinstance(value, Tensor):
            parts.append((value.dtype, value.shape))
        elif isinstance(value, list | tuple):
            parts.append(tuple(_parts(value, elementwise)))
        elif isinstance(value, int | float):  # The bridge passes the scalars of an elementwise op as inputs.
            parts.append(_SCALAR if elementwise else repr(value))
        elif isinstance(value, str | torch.dtype):
            parts.append(str(value))
    return parts


def _text(part: Any) -> str:
    if not isinstance(part, tuple):
        return part.encode(errors="replace").decode()
    if part and isinstance(part[0], torch.dtype):
        return tensor_text(*part)
    return f"[{', '.join(map(_text, part))}]"


def tensor_text(dtype: torch.dtype, shape: torch.Size) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"
