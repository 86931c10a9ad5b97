"""`mark_step` and what else a program can ask about the lazy graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hpu_tp.emulator.device import DEVICE
from hpu_tp.emulator.tensors import lazy_of

_closures: list[Callable[[], Any]] = []


def is_lazy() -> bool:
    return DEVICE.flags.lazy_mode != 0


def mark_step(device_str: str = "", sync: bool = False) -> None:
    if is_lazy():
        DEVICE.mark_step()
        closures, _closures[:] = _closures[:], []
        for closure in closures:
            closure()


def add_step_closure(closure: Callable[..., Any], args: Sequence[Any] = ()) -> None:
    if is_lazy():
        _closures.append(functools.partial(closure, *args))


def get_view_hash(tensor: torch.Tensor) -> int:
    if tensor.is_cpu or tensor.is_meta:
        return 0
    lazy = lazy_of(tensor)
    DEVICE.guard(lazy)
    chain = []
    while lazy.parent is not None:
        chain.append(lazy.geometry)
        lazy = lazy.parent
    return hash((*chain, lazy.shape)) % 2**63 + 1 if chain else 0
