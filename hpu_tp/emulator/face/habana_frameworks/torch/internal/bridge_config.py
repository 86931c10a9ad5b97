"""The flags that can change while a program runs."""

import contextlib
from collections.abc import Iterator
from typing import Any

from hpu_tp.emulator.device import DEVICE
from hpu_tp.emulator.unsupported import NotEmulatedError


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
