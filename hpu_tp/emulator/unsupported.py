"""How the emulator refuses what it does not model, and a torch that cannot host it."""

import functools
import sys
from typing import NoReturn

import torch

from hpu_tp.errors import HpuTpError, InputError


class NotEmulatedError(HpuTpError, NotImplementedError):
    def __init__(self, what: str) -> None:
        super().__init__(f"{what} is not emulated by hpu_tp")


def name_missing_attributes(package: str) -> None:
    """Has each loaded module of `package` refuse what it lacks, with an AttributeError so that `hasattr` works."""

    def refuse(module: str, name: str) -> NoReturn:
        raise AttributeError(f"{module}.{name} is not emulated by hpu_tp")

    for name in list(sys.modules):
        if name.startswith(package):
            vars(sys.modules[name])["__getattr__"] = functools.partial(refuse, name)


def check_torch() -> None:
    has_python_devices = hasattr(getattr(torch._C, "_acc", None), "create_empty_tensor")
    if not (has_python_devices and torch.distributed.is_available() and torch.distributed.is_gloo_available()):
        raise InputError(
            f"the emulator cannot run on torch {torch.__version__}, which lacks gloo or devices written in Python: "
            "pip install torch==2.13.0"
        )
    if (backend := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise InputError(f"the emulator needs torch's slot for an extra device, which {backend!r} took: uninstall that")
