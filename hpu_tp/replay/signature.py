"""All that guards could ask of a call's arguments, in a form that is quick to compare."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from hpu_tp.replay import internals

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_SCALARS = (type(None), bool, int, str, bytes, torch.dtype, torch.device)


def signature_of(values: Iterable[Any], opaque: list[Any], met: dict[int, int]) -> tuple[Hashable, ...]:
    """An object that it cannot look into counts by its type alone, and is added to `opaque`. `met` starts empty."""
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if id(value) in met:
            parts.append(met[id(value)])  # A graph takes a tensor once, however often it is given.
        elif kind in _PLAIN_TENSORS and value.layout is torch.strided and not value.is_nested:
            met[id(value)] = len(met)
            parts.append((kind, value.shape, value.stride(), value.dtype, value.device))
        elif kind in _SCALARS:
            parts.append((kind, value))
        elif kind is float:
            parts.append((kind, repr(value)))  # 0.0 equals -0.0, and NaN equals nothing.
        elif kind is dict:
            met[id(value)] = len(met)
            parts.append((kind, tuple(value), signature_of(value.values(), opaque, met)))
        elif kind is list or isinstance(value, tuple):
            met[id(value)] = len(met)
            parts.append((kind, signature_of(value, opaque, met)))
        else:
            parts.append(kind)
            opaque.append(value)
    return tuple(parts)


def tensor_check(values: Sequence[Any], signature: Sequence[Any]) -> Callable[..., bool] | None:
    """If the values are distinct tensors: torch's own check for their signature, which takes a tenth of the time."""
    are_tensors = all(type(part) is tuple and part[0] in _PLAIN_TENSORS for part in signature)
    return internals.tensor_guards(values).check if are_tensors else None
