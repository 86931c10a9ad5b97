"""Random numbers."""

import torch

from hpu_tp.emulator.device import DEVICE


def manual_seed(seed: int) -> None:
    DEVICE.generator.manual_seed(int(seed))


manual_seed_all = manual_seed


def initial_seed() -> int:
    return DEVICE.generator.initial_seed()


def get_rng_state(device: object = "hpu") -> torch.Tensor:
    return DEVICE.generator.get_state()


def set_rng_state(new_state: torch.Tensor, device: object = "hpu") -> None:
    DEVICE.generator.set_state(new_state)
