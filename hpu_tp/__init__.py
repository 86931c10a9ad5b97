"""Less host time in tensor-parallel inference on Intel Gaudi."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hpu_tp.version import VERSION

if TYPE_CHECKING:
    from hpu_tp.bridge import enable_lazy_collectives
    from hpu_tp.collectives.communicator import Communicator
    from hpu_tp.collectives.scheduling.parameters import ParameterBroadcast
    from hpu_tp.collectives.steps import optimize, step
    from hpu_tp.errors import HpuTpError
    from hpu_tp.settings import Settings
    from hpu_tp.tracing.block import analyze

__version__ = VERSION
__all__ = [
    "Communicator",
    "HpuTpError",
    "ParameterBroadcast",
    "Settings",
    "analyze",
    "enable_lazy_collectives",
    "optimize",
    "step",
]

# Loaded on first use: importing torch can load Intel's bridge, after which its flags are fixed.
_HOMES = {
    "Communicator": "collectives.communicator",
    "HpuTpError": "errors",
    "ParameterBroadcast": "collectives.scheduling.parameters",
    "Settings": "settings",
    "analyze": "tracing.block",
    "enable_lazy_collectives": "bridge",
    "optimize": "collectives.steps",
    "step": "collectives.steps",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hpu_tp' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"hpu_tp.{_HOMES[name]}"), name)
    return globals()[name]
