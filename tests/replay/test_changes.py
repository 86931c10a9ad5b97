"""Each change between two steps is seen before the second, with no audit."""

import contextlib
import copy
import dataclasses
import os
import threading
import types

import pytest
import torch
from torch import nn

from hpu_tp.replay import replayer
from tests.replay.stacks import WIDTH, Layer, Model, Twins, computing, forward_only, in_place, original, wrap

FACTOR = 3
TABLE = {"offset": 1}
LOCAL = threading.local()


def helper(x):
    return x * FACTOR + TABLE["offset"]


@dataclasses.dataclass(slots=True)
class Slotted:
    power: int = 1


class Rich(Layer):
    bonus = 1

    def __init__(self):
        super().__init__()
        self.config = types.SimpleNamespace(gain=1, nested={"flip": False})
        self.slotted = Slotted()
        self.biases = [torch.randn(WIDTH)]
        self.experts = tuple(torch.randn(WIDTH) for _ in range(20))
        self.chain = nn.Sequential(nn.ReLU(), nn.Softsign(), nn.Sigmoid())

    @property
    def extra(self):
        return self.bonus + len(os.environ.get("REPLAY_TEST", ""))

    def forward(self, x):
        y = helper(super().forward(x)) * self.config.gain + sum(self.biases) + self.experts[-1] + self.extra
        y = y + self.chain(x) ** self.slotted.power + getattr(self, "optional", 0) + self.linear.weight.shape[0]
        return -y if self.config.nested["flip"] else y


def move_first_to_the_end(layer):
    layer.chain._modules["1"] = layer.chain._modules.pop("1")


CHANGES = {
    "weight rebound": lambda layer: setattr(layer.linear, "weight", nn.Parameter(torch.randn(WIDTH, WIDTH))),
    "bias removed": lambda layer: setattr(layer.linear, "bias", None),
    "buffer rebound": lambda layer: setattr(layer, "shift", torch.randn(WIDTH)),
    "state assigned": lambda layer: layer.load_state_dict(Rich().state_dict(), assign=True),
    "module swapped": lambda layer: setattr(layer, "activation", nn.SiLU()),
    "modules reordered": move_first_to_the_end,
    "class swapped": lambda layer: setattr(layer.activation, "__class__", nn.Softsign),
    "method replaced": lambda layer: setattr(layer.activation, "forward", torch.sin),
    "attribute": lambda layer: setattr(layer, "scale", 5),
    "attribute added": lambda layer: setattr(layer, "optional", 7),
    "train": lambda layer: layer.train(),
    "plain object": lambda layer: setattr(layer.config, "gain", 4),
    "nested dict": lambda layer: layer.config.nested.update(flip=True),
    "slot": lambda layer: setattr(layer.slotted, "power", 2),
    "list item": lambda layer: layer.biases.__setitem__(0, torch.randn(WIDTH)),
    "list grown": lambda layer: layer.biases.append(torch.randn(WIDTH)),
    "long tuple": lambda layer: setattr(layer, "experts", tuple(torch.randn(WIDTH) for _ in range(20))),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_a_layer(name):
    twins = Twins(Rich, plain=list(CHANGES).index(name) % 2).learn()
    twins.change(CHANGES[name])
    assert twins.step() < 2
    twins.learn()


def test_a_python_whose_dicts_have_no_versions(monkeypatch):
    monkeypatch.setattr(replayer, "CAN_WATCH", False)
    assert Twins().refusal() == "replay needs CPython 3.10 to 3.12"


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setitem(globals(), "FACTOR", 4),
        lambda patch: patch.setitem(globals(), "helper", lambda x: -x),
        lambda patch: patch.setitem(TABLE, "offset", 2),
        lambda patch: patch.setattr(Rich, "bonus", 9),
        lambda patch: patch.setattr(nn.Tanh, "forward", lambda self, x: x.cos()),
        lambda patch: patch.setenv("REPLAY_TEST", "on"),
    ],
    ids=["global", "function", "global dict", "class attribute", "torch's class", "environment"],
)
def test_a_change_outside_the_layers(change, monkeypatch):
    twins = Twins(Rich).learn()
    change(monkeypatch)
    assert twins.step() == 0
    twins.learn()


def test_a_closure():
    gain = 2

    class Closed(nn.Module):
        def forward(self, x):
            return x * gain

    twins = Twins(Closed).learn()
    gain = 3
    assert twins.step() == 0


def test_thread_local_state_is_read_in_the_thread_of_the_step():
    class Local(nn.Module):
        def forward(self, x):
            return x + LOCAL.bias

    def in_another_thread():
        LOCAL.bias = torch.randn(WIDTH)
        with torch.no_grad():
            outcomes.append(twins.step())

    LOCAL.bias, outcomes = torch.randn(WIDTH), []
    twins = Twins(Local).learn()
    thread = threading.Thread(target=in_another_thread)
    thread.start()
    thread.join(120)
    assert len(outcomes) == 1


def test_weights_changed_in_place_need_no_new_recording():
    twins = Twins().learn()
    twins.change(lambda layer: layer.load_state_dict(Layer().state_dict()))
    assert twins.step() == 2


def test_a_weight_given_other_memory_of_another_shape():
    class Mean(Layer):
        def forward(self, x):
            return x + self.linear.weight.sum(0) / len(self.linear.weight)

    twins = Twins(Mean).learn()
    twins.change(lambda layer: setattr(layer.linear.weight, "data", torch.randn(7, WIDTH)))
    assert twins.step() < 2


@pytest.mark.parametrize("how", [wrap, in_place])
@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_on_a_layer_runs_from_the_next_step_until_it_is_removed(how, register):
    twins, handles = Twins(how=how).learn(), []
    twins.change(lambda layer: handles.append(getattr(layer, register)(lambda *seen: seen[-1][0] * 2)))
    assert [twins.step() for _ in range(5)][-1] == 1
    for handle in handles:
        handle.remove()
    twins.learn()


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_a_global_hook():
    twins = Twins(how=in_place).learn()
    with nn.modules.module.register_module_forward_hook(lambda module, args, output: output + 1):
        assert twins.step() == 0


@pytest.mark.parametrize("how", [wrap, in_place, forward_only])
def test_a_layer_replaced_in_its_list(how):
    twins = Twins(how=how).learn()
    new = Layer().eval()
    twins.model.layers[1], twins.twin.layers[1] = (how(copy.deepcopy(new), backend="eager") for _ in range(2))
    assert [twins.step() for _ in range(8)][-1] == 2


def test_the_model_changes_a_layer_between_two_layers():
    class Meddling(Model):
        def forward(self, x, scale=2):
            x = self.layers[0](x)
            original(self.layers[1]).scale = scale
            return self.layers[1](x)

    twins = Twins(model=Meddling).learn()
    assert twins.step(torch.randn(3, WIDTH), 5) == 1


def test_the_model_changes_what_the_layers_share_between_two_of_them():
    class Meddling(Model):
        def forward(self, x, offset=1):
            TABLE["offset"] = 1
            x = self.layers[0](x)
            TABLE["offset"] = offset
            return self.layers[1](x)

    twins = Twins(Rich, model=Meddling).learn()
    try:
        assert twins.step(torch.randn(3, WIDTH), 5) == 1
    finally:
        TABLE["offset"] = 1


class Sensitive(nn.Module):
    """Dynamo folds each of these questions into the graph."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH))

    def forward(self, x, other=None, number=1):
        y = (x.float() @ self.weight) / x.shape[0] + x.stride(0) + (x.dtype == torch.float64) + torch.full((), 0.1)
        y = y + (other is None) + (other is x) + (other is self.weight) + isinstance(number, bool)
        y = y + torch.are_deterministic_algorithms_enabled() + torch.compiler.is_compiling()
        return (y if other is None else y + other[0]) + torch.copysign(torch.ones(()), y * 0 + 1) * number


def same(x):
    return x, x


@pytest.mark.parametrize(
    ("usual", "unusual"),
    [
        (lambda: (torch.randn(3, WIDTH),), lambda: (torch.randn(5, WIDTH),)),
        (lambda: (torch.randn(3, WIDTH),), lambda: (torch.randn(WIDTH, 3).t(),)),
        (lambda: (torch.randn(3, WIDTH),), lambda: (torch.randn(3, WIDTH).double(),)),
        (lambda: same(torch.randn(3, WIDTH)), lambda: (torch.randn(3, WIDTH), torch.randn(3, WIDTH))),
        (lambda: (torch.randn(3, WIDTH), None), lambda: same(torch.randn(3, WIDTH))),
        (lambda: (torch.randn(3, WIDTH), None, 1), lambda: (torch.randn(3, WIDTH), None, 2)),
        (lambda: (torch.randn(3, WIDTH), None, 1), lambda: (torch.randn(3, WIDTH), None, True)),
    ],
    ids=["shape", "strides", "dtype", "aliases", "none", "number", "bool"],
)
def test_other_arguments(usual, unusual):
    twins = Twins(Sensitive, depth=1).learn(usual)
    assert twins.step(*unusual()) == 0


def test_an_argument_that_is_one_of_the_layers_weights():
    twins, x, other = Twins(Sensitive, depth=1), torch.randn(3, WIDTH), nn.Parameter(torch.randn(WIDTH, WIDTH))
    runs = [lambda each=each: each(x, each.layers[0].weight) for each in (twins.model, twins.twin)]
    assert [twins.step_apart(*runs) for _ in range(5)][-1] == 1
    assert twins.step(x, other) == 0


def test_aliases_of_another_argument():
    twins, (x, y) = Twins(computing(lambda self, x, a, b: x * 2 + a - b), depth=1), torch.randn(2, 3, WIDTH)
    x, y = x.clone(), y.clone()
    assert twins.learn(lambda: (x, y, x)).step(x, y, y) == 0


def test_keywords_in_another_order():
    class Difference(nn.Module):
        def forward(self, x, a, b):
            return x + a - b

    twins, (x, a, b) = Twins(Difference), torch.randn(3, WIDTH).unbind()
    assert [twins.step(x.clone(), a=a.clone(), b=b.clone()) for _ in range(5)][-1] == 2
    assert twins.step(x.clone(), b=a.clone(), a=b.clone()) == 0


@contextlib.contextmanager
def switched(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


class Negating(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return -result if function is torch.copysign else result


@pytest.mark.parametrize(
    "mode",
    [
        torch.enable_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: switched(torch.set_default_dtype, torch.float64, torch.float32),
        lambda: switched(torch.use_deterministic_algorithms, True, False),
        lambda: torch.compiler.set_stance("force_eager"),
        Negating,
    ],
    ids=["grad", "inference", "autocast", "default dtype", "deterministic", "stance", "function mode"],
)
def test_another_mode(mode):
    twins, x = Twins(Sensitive, depth=1, backend="aot_eager").learn(), torch.randn(3, WIDTH)

    def run(model):
        with mode():
            return model(x)

    assert twins.step_apart(lambda: run(twins.model), lambda: run(twins.twin)) == 0
    twins.learn()


def test_a_function_mode_is_never_replayed():
    with Negating():
        assert "a torch function mode" in Twins(Sensitive, depth=1).refusal()


def test_a_model_cast_to_another_dtype():
    class Scaling(nn.Linear):
        def forward(self, x):
            return x * self.weight.sum() + (self.weight.dtype == torch.float64)

    twins = Twins(lambda: Scaling(WIDTH, WIDTH), plain=True).learn()
    twins.change(nn.Module.double)
    assert twins.step() == 0


def test_an_attribute_of_a_weight():
    def forward(self, x):
        return x * self.linear.weight.gain

    def make_layer():
        layer = computing(forward)()
        layer.linear.weight.gain = 2
        return layer

    twins = Twins(make_layer, depth=1)
    original(twins.twin.layers[0]).linear.weight.gain = 2
    twins.learn().change(lambda layer: setattr(layer.linear.weight, "gain", 3))
    assert twins.step() == 0


def test_an_item_moved_from_one_list_to_the_next():
    twins = Twins(computing(lambda self, x: x * sum(self.a) + sum(self.b), a=[2, 2], b=[2, 2]), depth=1).learn()
    twins.change(lambda layer: layer.b.append(layer.a.pop(0)))
    assert twins.step() == 0


def test_autocast_switched_on_between_two_layers():
    class Mixed(Model):
        def forward(self, x, low=False):
            x = self.layers[0](x)
            with torch.autocast("cpu", torch.bfloat16, enabled=low):
                return self.layers[1](x)

    twins = Twins(model=Mixed, backend="aot_eager").learn()
    assert twins.step(torch.randn(3, WIDTH), True) == 1
