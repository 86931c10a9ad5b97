"""Small stacks of compiled layers, and a guarded twin to hold each of them to."""

import copy

import torch
from torch import nn

from hpu_tp.replay import Hints, attach
from hpu_tp.settings import Settings

WIDTH = 4
LEARNING_STEPS = 6


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.activation = nn.Tanh()
        self.register_buffer("shift", torch.randn(WIDTH))
        self.scale = 2

    def forward(self, x):
        y = self.activation(self.linear(x)) * self.scale + self.shift
        return y.flip(-1) if self.training else y


class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x, *args, **kwargs):
        for layer in self.layers:
            x = layer(x, *args, **kwargs)
        return x


def wrap(layer, **options):
    return torch.compile(layer, **options)


def in_place(layer, **options):
    layer.compile(**options)
    return layer


def forward_only(layer, **options):
    layer.forward = torch.compile(layer.forward, **options)
    return layer


def original(layer):
    return getattr(layer, "_orig_mod", layer)


class Twins:
    """Two equal models. One is replayed, and the other always runs under its guards."""

    def __init__(self, make_layer=Layer, *, depth=2, model=Model, how=wrap, plain=False, audit=10**6, **options):
        hints = Hints(**options.pop("hints", {}))
        torch.manual_seed(0)
        self.model = model([make_layer() for _ in range(depth)]).eval()
        self.twin = copy.deepcopy(self.model)
        for each in (self.model, self.twin):
            for index, layer in enumerate(each.layers):
                each.layers[index] = how(layer, **{"backend": "eager", **options})
        hints = hints._replace(plain_loop=(self.model, "layers") if plain else None)
        self.replayer = attach(self.model, Settings(mode="auto", replay_audit=audit), hints)

    def compile(self):
        """Otherwise the first layer is a step behind the others, since its first call compiles."""
        self.twin(torch.randn(3, WIDTH))
        return self

    def change(self, change, index=-1):
        for each in (self.model, self.twin):
            torch.manual_seed(self.replayer.steps)
            change(original(each.layers[index]))

    def step(self, *args, **kwargs):
        """Returns how many calls were replayed. The twin gets a copy of the arguments, with the same aliases."""
        args = args or (torch.randn(3, WIDTH),)
        twin_args, twin_kwargs = copy.deepcopy((args, kwargs))
        return self.step_apart(lambda: self.model(*args, **kwargs), lambda: self.twin(*twin_args, **twin_kwargs))

    def step_apart(self, run_model, run_twin):
        before = self.replayer.replayed_calls
        # The twin runs last: a graph that it compiled would tell replay of the change.
        actual, expected = run_model(), run_twin()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        return self.replayer.replayed_calls - before

    def learn(self, arguments=tuple):
        """Steps until every layer is replayed."""
        replayed = [self.step(*arguments()) for _ in range(LEARNING_STEPS)]
        assert replayed[-1] == len(self.model.layers), (replayed, self.replayer.verdicts)
        return self

    def refusal(self, arguments=tuple, steps=LEARNING_STEPS):
        assert [self.step(*arguments()) for _ in range(steps)] == [0] * steps
        verdict = self.replayer.verdicts["layers.0"]
        assert not verdict.replayed
        return verdict.reason


def guard_checks(action):
    checks = []
    torch._C._dynamo.eval_frame.set_guard_complete_hook(lambda passed: checks.append(passed) or passed)
    try:
        action()
    finally:
        torch._C._dynamo.eval_frame.set_guard_complete_hook(None)
    return len(checks)


def computing(function, **attributes):
    """A class of layers with this `forward`."""

    class Custom(Layer):
        forward = function

        def __init__(self):
            super().__init__()
            vars(self).update(copy.deepcopy(attributes))

    return Custom
