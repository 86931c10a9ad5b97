"""Which builds of torch can host the emulator."""

import torch

from hpu_tp.errors import InputError

TESTED_TORCH = "2.13.0"


def check_torch() -> None:
    has_python_devices = hasattr(getattr(torch._C, "_acc", None), "create_empty_tensor")
    if not (has_python_devices and torch.distributed.is_available() and torch.distributed.is_gloo_available()):
        raise InputError(
            f"the emulator cannot run on torch {torch.__version__}, which lacks gloo or devices written in Python: "
            f"pip install torch=={TESTED_TORCH}"
        )
    if (backend := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise InputError(f"the emulator needs torch's slot for an extra device, which {backend!r} took: uninstall that")
