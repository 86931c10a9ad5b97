"""Installs the emulator in torch as the device "hpu"."""

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from hpu_tp.emulator import autocast, custom_ops, metrics
from hpu_tp.emulator.device import DEVICE
from hpu_tp.emulator.flags import Flags
from hpu_tp.emulator.kernels import KERNELS
from hpu_tp.emulator.operators import dispatch

# torch would take these apart, and a 3-D linear would come out as a view. The bridge has one kernel for each.
_ATOMIC = {"linear", "matmul"}
# torch's own definitions of these read no values: they share a tensor, or allocate one and fill it.
_LEFT_TO_TORCH = {"detach", "detach_", "lift", "lift_fresh", "is_pinned", "is_same_size", "_pin_memory", "is_set_to"}
_libraries: list[torch.library.Library] = []  # A library's kernels last only as long as it does.


def boot(device_module: ModuleType) -> None:
    DEVICE.configure(Flags.from_env(os.environ))
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("hpu", backend_module=device_module)
    aten = torch.library.Library("aten", "IMPL")
    every_namespace = torch.library.Library("_", "IMPL")
    hpu = torch.library.Library("hpu", "FRAGMENT")
    _libraries.extend([aten, every_namespace, hpu])
    kernels = {name: functools.partial(dispatch, f"aten::{name}") for name in _operator_names()} | KERNELS
    for name, kernel in kernels.items():
        aten.m.impl(name, "PrivateUse1", kernel, False)  # type: ignore[union-attr]  # Library.impl is 10 times slower.
    autocast.register(aten, every_namespace)
    custom_ops.register(hpu)
    _copy_and_pickle_by_value()
    metrics.start_global_metrics()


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


def _copy_and_pickle_by_value() -> None:
    """torch copies and pickles a tensor through its storage, which holds no bytes here."""
    deepcopy: Callable[..., Any] = torch.Tensor.__deepcopy__
    reduce: Callable[..., Any] = torch.Tensor._reduce_ex_internal

    def deepcopy_by_value(tensor: torch.Tensor, memo: dict[int, Any]) -> Any:
        if tensor.device.type != "hpu" or not tensor.is_leaf:
            return deepcopy(tensor, memo)
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    def reduce_by_value(tensor: torch.Tensor, protocol: int) -> Any:
        if tensor.device.type != "hpu":
            return reduce(tensor, protocol)
        state = (tensor.detach().cpu(), tensor.dtype, str(tensor.device), tensor.requires_grad)
        return torch._utils._rebuild_device_tensor_from_cpu_tensor, state

    torch.Tensor.__deepcopy__ = deepcopy_by_value  # type: ignore[method-assign]
    torch.Tensor._reduce_ex_internal = reduce_by_value  # type: ignore[method-assign]
