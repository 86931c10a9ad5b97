"""The device's random numbers. They are apart from the host's, and don't depend on where the steps fall."""

from collections.abc import Sequence
from typing import Any

import torch

from hpu_tp.emulator.device import DEVICE
from hpu_tp.emulator.memory import OnHost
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


def register() -> None:
    torch.Generator = Generator  # type: ignore[misc, assignment]


def seeded(kernel: Kernel, generator: torch.Generator | None) -> Kernel:
    """`kernel` with a stream of its own, which each replay continues."""
    with OnHost():
        seed = int(torch.randint(2**62, (), generator=generator or DEVICE.generator))

    def run(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        nonlocal seed
        host_state = torch.default_generator.get_state()
        torch.default_generator.manual_seed(seed)
        try:
            return kernel(tensors)
        finally:
            seed = int(torch.randint(2**62, ()))
            torch.default_generator.set_state(host_state)

    return run


def manual_seed(seed: int) -> None:
    DEVICE.generator.manual_seed(int(seed))


def initial_seed() -> int:
    return DEVICE.generator.initial_seed()


def get_rng_state(device: object = "hpu") -> torch.Tensor:
    return DEVICE.generator.get_state()


def set_rng_state(new_state: torch.Tensor, device: object = "hpu") -> None:
    DEVICE.generator.set_state(new_state)
