"""The short cut through a plain loop, which skips the key of each call."""

import pytest
import torch
from torch import nn

from hpu_tp.replay.replayer import Replayer
from tests.replay.stacks import WIDTH, Layer, Model, Twins, computing, original

CURSOR = {"next": 0}
HANDED_ON = {"tensor": None}


class Residual(Model):
    def forward(self, x, meddle=lambda index, y: y):
        y, residual = x, None
        for index, layer in enumerate(self.layers[:]):
            y, residual = layer(x, meddle(index, y), residual)
        return y + residual


def decoder(self, positions, y, residual):
    gain = 2 if self.flag else 3
    return self.linear(y) * gain / y.stride(0) + positions, y * 1 if residual is None else y + residual


def decoders():
    return Twins(computing(decoder, flag=False), depth=4, model=Residual, plain=True).learn()


def test_only_the_first_layer_needs_a_key(monkeypatch):
    twins, identify, asked = decoders(), Replayer._identify, []
    twins.change(lambda layer: setattr(layer, "made_on_first_use", [torch.ones(1)]))
    twins.learn()
    monkeypatch.setattr(Replayer, "_identify", lambda *args: asked.append(args[2]) or identify(*args))

    assert twins.step() == 4
    assert asked == [0]
    assert isinstance(twins.model.layers, nn.ModuleList)


def test_a_layer_that_is_given_another_tensor():
    def meddle(index, y):
        return y.t().contiguous().t() if index == 2 else y

    assert decoders().step(torch.randn(3, WIDTH), meddle) < 4


def test_a_flag_that_varies_in_one_layer():
    twins = decoders()
    for flag in [True, False, True, False]:
        twins.change(lambda layer, flag=flag: setattr(layer, "flag", flag))
        twins.learn()


def test_a_tensor_that_varies_in_one_layer():
    def rebind():
        twins.change(lambda layer: setattr(layer, "shift", torch.randn(WIDTH)))
        return ()

    twins = Twins(plain=True)
    twins.learn(rebind).learn(rebind)


def test_layers_that_write_to_what_they_share():
    def forward(self, x):
        CURSOR["next"] += 1
        return x * 2 + CURSOR["next"]

    class Rewinding(Model):
        def forward(self, x):
            CURSOR["next"] = 0
            return super().forward(x), CURSOR["next"]

    twins = Twins(computing(forward), depth=3, model=Rewinding, plain=True, dynamic=False)
    for _ in range(3):
        replayed = [twins.step() for _ in range(4)]
    assert replayed == [3] * 4


def test_a_layer_takes_the_tensor_that_the_one_before_it_has_shared():
    def forward(self, x):
        y = self.linear(x) + HANDED_ON["tensor"]
        if self.hands_on:
            HANDED_ON["tensor"] = y * 2
        return y

    class Handing(Model):
        def forward(self, x):
            HANDED_ON["tensor"] = x * 3
            return super().forward(x)

    twins = Twins(computing(forward, hands_on=True), depth=3, model=Handing, plain=True, dynamic=False)
    twins.change(lambda layer: setattr(layer, "hands_on", False))  # Only a layer that just reads may take a short cut.
    twins.learn().learn()


def test_layers_that_an_audited_step_left_out_are_audited_in_the_next():
    class StopsEarly(Model):
        def forward(self, x, depth=3):
            for layer in self.layers[:depth]:
                x = layer(x)
            return x

    twins = Twins(depth=3, model=StopsEarly, audit=4, plain=True).compile()
    replayed = [twins.step(torch.randn(3, WIDTH), depth) for depth in [3, 3, 3, 3, 3, 1, 3, 3]]
    assert replayed == [0, 0, 3, 3, 3, 0, 1, 3]


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_on_the_compiled_wrapper_runs(register):
    twins = Twins(plain=True).learn()
    for model in (twins.model, twins.twin):
        getattr(model.layers[1], register)(lambda *seen: seen[-1][0].expand(3, WIDTH) * 2)
    twins.learn()


def test_layers_that_change_places():
    twins = Twins(depth=3, plain=True).learn()
    for model in (twins.model, twins.twin):
        model.layers[1], model.layers[2] = model.layers[2], model.layers[1]
    assert twins.step() == 3


def test_the_list_is_back_after_an_error():
    twins = Twins(Layer, plain=True).learn()
    with pytest.raises(RuntimeError):
        twins.model(torch.ones(3, WIDTH + 1))
    assert isinstance(twins.model.layers, nn.ModuleList)
    assert isinstance(original(twins.model.layers[0]), Layer)
