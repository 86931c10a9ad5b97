"""The device's random numbers. They are apart from the host's, and don't depend on where the steps fall."""

from collections.abc import Sequence
from typing import Any

import torch

from hpu_tp.emulator.device import DEVICE
from hpu_tp.emulator.memory import on_host
from hpu_tp.emulator.nodes import Kernel


class _AnyGenerator(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class Generator(metaclass=_AnyGenerator):
    """Takes the place of `torch.Generator`, which a device written in Python cannot extend.

    The device gets a generator of the host, because Dynamo fails on any subclass.
    """

    def __new__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator("cpu" if torch.device(device).type == "hpu" else device)


def seeded(kernel: Kernel, generator: torch.Generator | None) -> Kernel:
    """`kernel` with a seed that is drawn now. Each replay draws a new one, and a dry run draws none."""

    def draw() -> int:
        with on_host():
            return int(torch.randint(2**62, (), generator=generator or DEVICE.generator))

    unused = [] if DEVICE.dry_run else [draw()]

    def run(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        seed = unused.pop() if unused else draw()
        with torch.random.fork_rng(devices=[], device_type="cpu"):
            torch.default_generator.manual_seed(seed)
            return kernel(tensors)

    return run
