"""Random changes between steps. Every step must equal that of a twin which always runs under its guards."""

import contextlib
import random

import pytest
import torch
from torch import nn

from tests.replay.stacks import WIDTH, Layer, Model, Twins, in_place, original, wrap

STEPS = 120
SHARED = {"gain": 1}


class Block(Layer):
    def __init__(self):
        super().__init__()
        self.experts = tuple(torch.randn(WIDTH) for _ in range(17))
        self.cache = [torch.zeros(WIDTH)]

    def forward(self, x, other):
        self.cache[0].copy_(x[0].float())
        y = super().forward(x).float() + self.experts[3] * SHARED["gain"] + self.cache[0]
        return (y + other) / x.shape[0] + (other is x) + x.stride(0)


def toggle_hook(layer):
    if layer._forward_hooks:
        layer._forward_hooks.clear()
    else:
        layer.register_forward_hook(lambda module, args, output: output * 2)


CHANGES = [
    lambda layer: layer.linear.weight.data.normal_(),
    lambda layer: layer.experts[3].normal_(),
    lambda layer: setattr(layer.linear, "weight", nn.Parameter(torch.randn(WIDTH, WIDTH))),
    lambda layer: setattr(layer.linear.weight, "data", torch.randn(WIDTH, WIDTH)),
    lambda layer: setattr(layer, "shift", torch.randn(WIDTH)),
    lambda layer: setattr(layer, "experts", tuple(torch.randn(WIDTH) for _ in range(17))),
    lambda layer: layer.cache.__setitem__(0, torch.zeros(WIDTH)),
    lambda layer: setattr(layer, "scale", 5 - layer.scale),
    lambda layer: layer.train(not layer.training),
    toggle_hook,
]
INPUTS = [
    lambda rows: (torch.randn(rows, WIDTH), torch.randn(rows, WIDTH)),
    lambda rows: (torch.randn(rows, WIDTH),) * 2,
    lambda rows: (torch.randn(WIDTH, rows).t(), torch.randn(WIDTH)),
]
MODES = [torch.inference_mode, contextlib.nullcontext, lambda: torch.autocast("cpu", torch.bfloat16)]


@pytest.mark.parametrize("seed", range(4))
def test_replay_equals_the_guarded_model(seed, monkeypatch):
    choices = random.Random(seed)
    twins = Twins(
        Block, depth=3, model=Model, how=[wrap, in_place, wrap][seed % 3], plain=seed % 2, audit=seed % 3 * 9 + 7
    )
    rows, inputs, mode, replayed = 3, INPUTS[0], MODES[0], 0
    for _ in range(STEPS):
        # Most steps change nothing, so that most changes meet a model that is being replayed.
        match choices.randrange(30):
            case 0 | 1 | 2:
                twins.change(choices.choice(CHANGES), choices.randrange(3))
            case 3:
                rows = choices.choice([1, 3, 5])
            case 4:
                inputs = choices.choice(INPUTS)
            case 5:
                mode = choices.choice(MODES)
            case 6:
                monkeypatch.setitem(SHARED, "gain", 3 - SHARED["gain"])
        with mode():
            replayed += twins.step(*inputs(rows))

    assert twins.replayer.stopped is None
    assert replayed > STEPS / 2
    for layer, twin in zip(twins.model.layers, twins.twin.layers, strict=True):
        assert torch.equal(original(layer).cache[0], original(twin).cache[0])
