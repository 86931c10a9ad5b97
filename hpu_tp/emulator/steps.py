"""`mark_step` and what else a program can ask about the lazy graph."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from hpu_tp.emulator.device import DEVICE
from hpu_tp.emulator.flags import switch
from hpu_tp.emulator.tensors import lazy_of
from hpu_tp.emulator.unsupported import NotEmulatedError

_closures: list[Callable[[], Any]] = []


def is_lazy() -> bool:
    return DEVICE.flags.lazy_mode != 0


@functools.cache
def is_enabled_lazy_collectives() -> bool:
    """Read at first use, as in the bridge, so it may disagree with the process group that was loaded."""
    return switch(os.environ, "PT_HPU_ENABLE_LAZY_COLLECTIVES", False)


def get_pt_compile_only_mode() -> bool:
    return DEVICE.compile_only


@contextlib.contextmanager
def env_setting(name: str, value: Any) -> Iterator[None]:
    if name != "PT_COMPILE_ONLY_MODE":
        raise NotEmulatedError(f"changing {name} while a program runs")
    before, DEVICE.compile_only = DEVICE.compile_only, bool(value)
    try:
        yield
    finally:
        DEVICE.compile_only = before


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
