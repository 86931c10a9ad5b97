"""The device's random numbers. They are apart from the host's, and don't depend on where the steps fall."""

from collections.abc import Sequence

import torch

from hpu_tp.emulator.device import DEVICE
from hpu_tp.emulator.memory import OnHost
from hpu_tp.emulator.nodes import Kernel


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
