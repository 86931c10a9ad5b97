"""Random steps and changes, of the kinds that replay promises to see at once."""

import random
import types

import pytest
import torch
from torch import nn

from tests.replay.stacks import WIDTH, Twins, computing

SHARED = types.SimpleNamespace()


def forward(self, x):
    y = self.activation(self.linear(x)) * self.scale + SHARED.bias
    return y.flip(-1) if SHARED.flips else y


@pytest.mark.parametrize("seed", range(2))
def test_replay_equals_the_guarded_model(seed):
    def change_one_layer_and_say_so():
        scale = draw.choice([2, 3])
        twins.change(lambda layer: setattr(layer, "scale", scale), [draw.randrange(5)])
        twins.replayer.forget()

    def swap_a_weight():
        twins.change(lambda layer: setattr(layer.linear, "bias", nn.Parameter(torch.randn(WIDTH))), [draw.randrange(5)])

    draw, twins = random.Random(seed), Twins(computing(forward), depth=5, audit=7)
    SHARED.flips = False
    for _ in range(300):
        SHARED.bias = torch.randn(WIDTH)
        SHARED.flips ^= draw.random() < 0.03
        if draw.random() < 0.06:
            draw.choice([change_one_layer_and_say_so, swap_a_weight])()
        twins.step(torch.randn(draw.choice([1, 3, 5]), WIDTH))

    assert twins.replayer.replayed_steps > 100
    assert twins.replayer.fallbacks > 0 == twins.replayer.failed_audits
