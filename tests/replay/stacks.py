"""Small stacks of compiled layers, and a guarded twin to hold each of them to."""

import copy
from unittest import mock

import torch
from torch import nn

from hpu_tp.replay import attach
from hpu_tp.settings import Settings
from hpu_tp.tracing import notes

WIDTH = 4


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

    def __init__(self, make_layer=Layer, *, depth=3, model=Model, how=wrap, audit=10**6, **options):
        self.model, self.twin = (build(make_layer, depth, model, how, options) for _ in range(2))
        self.replayer = attach(self.model, Settings(mode="auto", replay_audit=audit))

    def change(self, change, indices=None):
        for each in (self.model, self.twin):
            torch.manual_seed(self.replayer.steps)
            for index in range(len(each.layers)) if indices is None else indices:
                change(original(each.layers[index]))

    def step(self, *args, **kwargs):
        """Returns how many calls were replayed. The twin gets a copy of the arguments, with the same aliases."""
        args = args or (torch.randn(3, WIDTH),)
        twin_args, twin_kwargs = copy.deepcopy((args, kwargs))
        return self.step_apart(lambda: self.model(*args, **kwargs), lambda: self.twin(*twin_args, **twin_kwargs))

    def step_apart(self, run_model, run_twin):
        with mock.patch.object(notes, "replayed_regions", wraps=notes.replayed_regions) as told:
            torch.testing.assert_close(run_model(), run_twin(), rtol=0, atol=0)
        return sum(call.args[0] for call in told.call_args_list)

    def learn(self, arguments=tuple):
        """Steps until every layer but the first is replayed, and each has had its first audit."""
        depth = len(self.model.layers)
        replayed = [self.step(*arguments()) for _ in range(depth + 3)]
        assert replayed[-1] == depth - 1, (replayed, self.replayer.verdicts)
        return self

    def refusal(self, arguments=tuple):
        assert [self.step(*arguments()) for _ in range(6)] == [0] * 6
        assert self.replayer.replayed_steps == 0
        return self.replayer.why_not


def build(make_layer, depth, model, how, options):
    torch.manual_seed(0)
    return model([how(make_layer().eval(), **{"backend": "eager", **options}) for _ in range(depth)])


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
