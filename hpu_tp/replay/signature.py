"""All that guards could ask of a call's arguments, in a form that is quick to compare."""

from collections.abc import Hashable, Iterable
from typing import Any

import torch

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_SCALARS = (bool, int, str, bytes, torch.dtype, torch.device)


def signature_of(values: Iterable[Any], opaque: list[Any]) -> tuple[Hashable, ...]:
    """An object that it cannot look into counts by its type alone, and is added to `opaque`."""
    parts: list[Any] = []
    _describe(values, parts, opaque, {})
    return tuple(parts)


def _describe(values: Iterable[Any], parts: list[Any], opaque: list[Any], met: dict[int, int]) -> None:
    for value in values:
        kind = type(value)
        if value is None:
            parts.append(None)
        elif id(value) in met:
            parts.append(met[id(value)])  # A graph takes a tensor once, however often it is given.
        elif kind in _PLAIN_TENSORS and value.layout is torch.strided and not value.is_nested:
            met[id(value)] = len(parts)
            parts.append((kind, value.shape, value.stride(), value.dtype, value.device))
        elif kind in _SCALARS:
            parts.append((kind, value))
        elif kind is float:
            parts.append((kind, repr(value)))  # 0.0 equals -0.0, and NaN equals nothing.
        elif kind is dict:
            met[id(value)] = len(parts)
            parts.append((kind, tuple(value)))
            _describe(value.values(), parts, opaque, met)
        elif kind is list or isinstance(value, tuple):
            met[id(value)] = len(parts)
            parts.append((kind, len(value)))
            _describe(value, parts, opaque, met)
        else:
            parts.append(kind)
            opaque.append(value)
