"""Each test changes something under a replayed model, and holds it to its guarded twin."""

import gc
import sys
import threading
import types
import weakref

import pytest
import torch
from torch import nn

from tests.replay.stacks import WIDTH, Layer, Model, Twins, computing, forward_only, in_place, original, wrap

FACTOR = 2
CONTEXT = types.SimpleNamespace(bias=None, negate=False)


def reading_shared_state(self, x):
    y = self.linear(x) * FACTOR + CONTEXT.bias
    return -y if CONTEXT.negate else y


SHARED_CHANGES = {
    "a global": lambda patch: patch.setattr(sys.modules[__name__], "FACTOR", 3),
    "a flag": lambda patch: patch.setattr(CONTEXT, "negate", True),
    "a tensor's shape": lambda patch: patch.setattr(CONTEXT, "bias", torch.randn(3, 1)),
    "a submodule's class": lambda patch: patch.setattr(nn.Linear, "forward", lambda self, x: x - self.bias),
}


@pytest.mark.parametrize("name", SHARED_CHANGES)
def test_a_change_to_what_all_layers_share_is_seen_in_the_same_step(name, monkeypatch):
    CONTEXT.bias = torch.randn(WIDTH)
    twins = Twins(computing(reading_shared_state)).learn()
    SHARED_CHANGES[name](monkeypatch)
    if name == "a submodule's class":
        torch.compiler.reset()  # Dynamo has no guard on the code of torch's own modules.

    assert twins.step() == 0
    assert (twins.replayer.fallbacks, twins.replayer.failed_audits) == (1, 0)
    twins.learn()


@pytest.mark.parametrize(
    "mode", [lambda: torch.autocast("cpu"), lambda: torch.compiler.set_stance("force_eager")], ids=["autocast", "eager"]
)
def test_another_mode_is_seen_in_the_same_step(mode):
    twins = Twins().learn()
    with mode():
        assert twins.step() == 0


def test_a_change_to_the_first_layer_has_the_others_checked_at_once():
    twins = Twins(depth=4).learn()
    twins.change(lambda layer: setattr(layer, "scale", 5), [0, 3])
    assert twins.step() == 0


def test_each_kind_of_layer_has_a_leader_of_its_own(monkeypatch):
    def forward(self, x):
        return self.linear(x) * (FACTOR if self.scale == 3 else 1)

    twins = Twins(computing(forward), depth=4)
    twins.change(lambda layer: setattr(layer, "scale", 3), [1, 3])
    assert [twins.step() for _ in range(6)][-1] == 2
    monkeypatch.setattr(sys.modules[__name__], "FACTOR", 7)
    assert twins.step() == 0


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_new_tensors_are_used_at_once_and_old_ones_are_freed(backend):
    CONTEXT.bias = torch.randn(WIDTH)
    twins = Twins(computing(reading_shared_state), backend=backend).learn()
    twins.change(lambda layer: setattr(layer.linear, "weight", nn.Parameter(torch.randn(WIDTH, WIDTH))))
    CONTEXT.bias = torch.randn(WIDTH)
    assert twins.step() == 2

    x = torch.randn(3, WIDTH)
    past = [weakref.ref(each) for each in (x, twins.model(x), CONTEXT.bias, twins.model.layers[2].linear.weight)]
    x = CONTEXT.bias = twins.model.layers[2].linear.weight = None
    gc.collect()
    assert [each() for each in past] == [None] * 4


def trim_rows(layer):
    layer.rows.data = layer.rows.data[:2]


class Memory(Layer):
    def __init__(self):
        super().__init__()
        self.rows = nn.Parameter(torch.randn(4, WIDTH))

    def forward(self, x):
        return x * self.scale + self.rows.sum(0) / len(self.rows)


OWN_CHANGES = {"a number": lambda layer: setattr(layer, "scale", 5), "a trimmed weight": trim_rows}


@pytest.mark.parametrize("name", OWN_CHANGES)
def test_a_change_to_one_layer_is_seen_at_its_audit(name, caplog):
    twins, x = Twins(Memory, audit=8, dynamic=False).learn(), torch.randn(3, WIDTH)
    twins.change(OWN_CHANGES[name], [2])
    if not torch.equal(twins.twin.layers[2](x), original(twins.twin.layers[2])(x)):
        pytest.skip("this torch's own guards miss the change")
    right = [torch.equal(twins.model(x), twins.twin(x)) for _ in range(12)]

    assert right == [False] * 4 + [True] * 8  # Its turns come in steps 3 and 11, and six steps had run.
    assert twins.replayer.failed_audits == caplog.text.count("an audit found that layers.2 had changed") == 1


def test_a_failed_audit_drops_the_notes_of_other_shapes_too():
    def larger():
        return (torch.randn(5, WIDTH),)

    twins = Twins(Memory, audit=8, dynamic=False).learn(larger).learn()
    twins.change(OWN_CHANGES["a number"], [2])
    for _ in range(8):
        twins.model(torch.randn(3, WIDTH))
    assert twins.step(*larger()) == 0


@pytest.mark.parametrize("name", OWN_CHANGES)
def test_after_forget_it_is_seen_at_once(name):
    twins = Twins(Memory).learn()
    twins.change(OWN_CHANGES[name], [2])
    twins.replayer.forget()
    assert twins.step() == 0


def test_a_layer_whose_state_alternates_is_never_trusted():
    def forward(self, x):
        self.odd = not self.odd
        return x + 1 if self.odd else x * 2

    twins = Twins(computing(forward, odd=False), depth=2)
    twins.change(lambda layer: setattr(layer, "odd", True), [1])
    assert twins.refusal().endswith("Dynamo has not run the same compiled code for it twice in a row")


def test_a_guess_is_not_trusted_until_it_has_been_seen():
    """Past its limit Dynamo runs the second layer eagerly, and the code that it has run last is the first layer's."""
    twins = Twins(depth=2, dynamic=False)
    twins.change(lambda layer: setattr(layer, "scale", 3), [1])
    with torch._dynamo.config.patch(recompile_limit=1):
        twins.refusal()


class Varying(Model):
    """Its last layer gets what `last` makes of the arguments."""

    last = staticmethod(lambda x, other: (x, other))

    def forward(self, x, other):
        for layer in self.layers[:-1]:
            x = layer(x, other)
        return self.layers[-1](*self.last(x, other))


def mixing(self, x, other):
    if isinstance(other, torch.Tensor):
        return x * len(x) + other * x.stride(0) * other.element_size()
    if type(other) in (list, tuple):
        return x * len(other) + other[0]
    if isinstance(other, dict):
        return x + other.get("shift", 9)
    return x / (other.divisor if isinstance(other, types.SimpleNamespace) else other)


ARGUMENTS = {
    "shape": (torch.randn(1, WIDTH), lambda x, other: (x[:2], other)),
    "strides": (torch.randn(1, WIDTH), lambda x, other: (x.t().contiguous().t(), other)),
    "dtype": (torch.randn(1, WIDTH), lambda x, other: (x, other.half())),
    "integer": (2, lambda x, other: (x, 3)),
    "sign of zero": (0.0, lambda x, other: (x, -0.0)),
    "length": ([1], lambda x, other: (x, [1, 1])),
    "item": ((1,), lambda x, other: (x, (2,))),
    "key": ({"shift": 1}, lambda x, other: (x, {"other": 1})),
    "object": (types.SimpleNamespace(divisor=2), lambda x, other: (x, types.SimpleNamespace(divisor=3))),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_layer_that_is_given_something_else(name, monkeypatch):
    usual, unusual = ARGUMENTS[name]
    twins = Twins(computing(mixing), model=Varying, dynamic=False).learn(lambda: (torch.randn(3, WIDTH), usual))
    monkeypatch.setattr(Varying, "last", staticmethod(unusual))
    assert twins.step(torch.randn(3, WIDTH), usual) == 1


def test_an_argument_that_is_no_longer_given_twice():
    class Doubling(Model):
        apart = False

        def forward(self, x):
            for layer in self.layers:
                x = layer(x, x + 1 if self.apart and layer is self.layers[-1] else x)
            return x

    twins = Twins(computing(lambda self, x, y: x * 2 - y), model=Doubling).learn()
    Doubling.apart = True
    assert twins.step() == 1


def test_a_layers_note_holds_only_for_its_own_arguments():
    class Repeating(Model):
        rows = 7

        def forward(self, x):
            return [layer(x.repeat(self.rows, 1)) for layer in self.layers]

    def forward(self, x):
        return x + 1 if len(self.shift) < len(x) else x - 1

    twins = Twins(computing(forward), model=Repeating, dynamic=True)
    twins.change(lambda layer: setattr(layer, "shift", torch.ones(5)))
    twins.change(lambda layer: setattr(layer, "shift", torch.ones(10)), [2])
    with torch._dynamo.config.patch(force_parameter_static_shapes=False):
        twins.learn()
        Repeating.rows = 3
        assert twins.step() == 0


def test_a_layer_that_is_called_twice_has_a_note_for_each_call():
    class Repeating(Model):
        def forward(self, x):
            CONTEXT.negate = False
            x = super().forward(super().forward(x))
            CONTEXT.negate = True
            return self.layers[1](x)

    CONTEXT.bias = torch.randn(WIDTH)
    twins = Twins(computing(reading_shared_state), model=Repeating, depth=2)
    try:
        assert [twins.step() for _ in range(7)][-1] == 3
    finally:
        CONTEXT.negate = False


def test_a_leader_vouches_only_for_its_own_kind_of_arguments():
    class Growing(Model):
        def forward(self, x):
            return [layer(x.repeat(rows, 1)) for rows, layer in enumerate(self.layers, 1)]

    def forward(self, x):
        return x + 1 if len(x) < len(CONTEXT.bias) else x - 1

    CONTEXT.bias = torch.ones(20)
    twins = Twins(computing(forward), model=Growing, dynamic=True)
    for _ in range(6):
        twins.step()
    CONTEXT.bias = torch.ones(8)
    twins.step()


def test_steps_whose_context_has_other_shapes_have_notes_of_their_own():
    def forward(self, x):
        return x + 1 if len(self.shift) < len(CONTEXT.bias) else x - 1

    CONTEXT.bias = torch.ones(20)
    twins = Twins(computing(forward), dynamic=True)
    twins.replayer.context = lambda: CONTEXT.bias
    twins.change(lambda layer: setattr(layer, "shift", torch.ones(5)))
    twins.change(lambda layer: setattr(layer, "shift", torch.ones(10)), [2])
    with torch._dynamo.config.patch(force_parameter_static_shapes=False):
        twins.learn()
        CONTEXT.bias = torch.ones(8)
        assert twins.step() == 0


def test_layers_that_change_places():
    twins = Twins()
    twins.change(lambda layer: setattr(layer, "scale", 3), [2])
    for _ in range(6):
        twins.step()
    for each in (twins.model, twins.twin):
        each.layers[1], each.layers[2] = each.layers[2], each.layers[1]
    assert twins.step() == 0


def test_another_forward_in_one_layer():
    twins = Twins().learn()
    twins.change(lambda layer: setattr(layer, "forward", types.MethodType(lambda self, x: x - 1, layer)), [2])
    assert twins.step() == 1


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
@pytest.mark.parametrize("how", [wrap, in_place, forward_only])
def test_a_hook_that_computes_runs_from_the_next_step(how, register):
    twins = Twins(how=how).learn()
    twins.change(lambda layer: getattr(layer, register)(lambda module, args, *output: (output or args)[0] + 1), [2])
    assert twins.step() == (2 if how is forward_only else 1)  # Around a compiled `forward`, torch runs the hooks.


def test_a_hook_that_computes_nothing_is_replayed_with_its_layer():
    calls = []

    @torch.compiler.disable
    def hook(module, args, output):
        calls.append(module)
        return args[0] if module.scale is None else None

    twins = Twins()
    twins.change(lambda layer: layer.register_forward_hook(hook))
    twins.learn()
    calls.clear()
    assert twins.step() == 2
    assert calls[:3] == [original(layer) for layer in twins.model.layers]


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_a_global_hook():
    twins = Twins().learn()
    with nn.modules.module.register_module_forward_hook(lambda module, args, output: output + 1):
        assert twins.step() == 0


def test_calls_outside_the_step_and_from_other_threads_keep_their_guards():
    class Threaded(Model):
        def forward(self, x):
            outputs = [self.layers[1](self.layers[0](x))]
            thread = threading.Thread(target=torch.inference_mode()(lambda: outputs.append(self.layers[2](outputs[0]))))
            thread.start()
            thread.join(120)
            return outputs[1]

    twins = Twins(model=Threaded)
    assert [twins.step() for _ in range(6)][-1] == 1
    x = torch.randn(3, WIDTH)
    assert twins.step_apart(lambda: twins.model.layers[1](x), lambda: twins.twin.layers[1](x)) == 0


def test_an_error_in_a_graph_reaches_the_caller_and_replay_goes_on():
    twins, x = Twins(computing(lambda self, x, index: x[index]), backend="aot_eager"), torch.randn(3, WIDTH)
    for _ in range(5):
        with pytest.raises(IndexError):
            twins.model(x, torch.tensor([0, 1, 9]))
        assert sys.getprofile() is None
        twins.step(x, torch.tensor([2, 0, 1]))

    assert twins.step(x, torch.tensor([2, 0, 1])) == 2
