"""How the emulator refuses what it does not model."""

from collections.abc import Callable
from typing import NoReturn

from hpu_tp.errors import HpuTpError


class NotEmulatedError(HpuTpError, NotImplementedError):
    def __init__(self, what: str) -> None:
        super().__init__(f"{what} is not emulated by hpu_tp")


def missing_attributes(module: str) -> Callable[[str], NoReturn]:
    """A module-level `__getattr__`. It raises AttributeError, so that `hasattr` still works."""

    def refuse(name: str) -> NoReturn:
        raise AttributeError(f"{module}.{name} is not emulated by hpu_tp")

    return refuse
