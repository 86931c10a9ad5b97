"""Installs the emulator in torch as the device "hpu"."""

import functools
import os
from types import ModuleType

import torch

from hpu_tp.emulator import autocast, rng, storages
from hpu_tp.emulator.compiling import hidden_from_dynamo
from hpu_tp.emulator.device import DEVICE
from hpu_tp.emulator.flags import Flags
from hpu_tp.emulator.hpex import experts, fp8, layers  # noqa: F401  # Importing them defines their operators.
from hpu_tp.emulator.kernels import KERNELS, HiddenMatmul
from hpu_tp.emulator.operators import dispatch
from hpu_tp.emulator.unsupported import NotEmulatedError

# torch would take these apart, and a 3-D linear would come out as a view. The bridge has one kernel for each.
_ATOMIC = {"linear", "matmul"}
# torch's own definitions of these do on a Gaudi too: they share or allocate a tensor, or check it through other ops.
_LEFT_TO_TORCH = {
    *("detach", "detach_", "lift", "lift_fresh", "is_pinned", "is_same_size", "_pin_memory", "is_set_to"),
    *("_assert_tensor_metadata", "_linalg_check_errors"),
}
_libraries: list[torch.library.Library] = []  # A library's kernels last only as long as it does.


def boot(device_module: ModuleType) -> None:
    DEVICE.configure(Flags(os.environ))
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("hpu", backend_module=device_module)
    aten = torch.library.Library("aten", "IMPL")
    every_namespace = torch.library.Library("_", "IMPL")
    _libraries.extend([aten, every_namespace])
    kernels = {name: functools.partial(dispatch, f"aten::{name}") for name in _operator_names()} | KERNELS
    for kernel in KERNELS.values():
        hidden_from_dynamo(kernel)
    for name, kernel in kernels.items():
        aten.m.impl(name, "PrivateUse1", kernel, False)  # type: ignore[union-attr]  # Library.impl is 10 times slower.
    if DEVICE.flags.lazy_mode:
        aten.impl("matmul", HiddenMatmul.apply, "AutogradPrivateUse1")
    autocast.register(aten, every_namespace)
    storages.register(aten)
    _print_copies_in_dry_runs()
    torch.Generator = rng.Generator  # type: ignore[misc]
    torch.accelerator.synchronize = _refuse_synchronize  # Some releases of torch would return without a step.
    torch.Tensor.record_stream = lambda self, s: None  # type: ignore[method-assign]  # All work runs in one order.
    torch._C._accelerator_emptyHostCache = lambda: None  # It would crash, for lack of an allocator of pinned memory.


def _print_copies_in_dry_runs() -> None:
    """torch's printing needs shapes that depend on values. One read of the tensor is the least that it can cost."""
    format_values = torch._tensor_str._tensor_str

    def format_copy(tensor: torch.Tensor, indent: int) -> str:
        return format_values(tensor.cpu() if DEVICE.dry_run else tensor, indent)

    torch._tensor_str._tensor_str = format_copy


def _refuse_synchronize(device: object = None, /) -> None:
    raise NotEmulatedError("torch.accelerator.synchronize")


def _operator_names() -> set[str]:
    names = set(_ATOMIC)
    for key in ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"):
        for qualified_name in torch._C._dispatch_get_registrations_for_dispatch_key(key):
            namespace, _, name = qualified_name.partition("::")
            stem = name.partition(".")[0]
            allocates = stem.endswith("_like") or stem.startswith(("new_", "_new_"))
            if namespace == "aten" and not (allocates or stem in _LEFT_TO_TORCH or stem.startswith("_foreach_")):
                names.add(name)
    return names
