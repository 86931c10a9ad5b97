"""The quick form of a layer's code does what Dynamo's does, and is used only where that is certain."""

import collections
import sys

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import fx, nn
from torch._dynamo.backends.common import aot_autograd

from tests.replay.stacks import WIDTH, Layer, Model, Twins, computing, original

Pair = collections.namedtuple("Pair", "first second")
STORED = None


def python_calls(twins, *args):
    """The names of the Python functions that the last layer's replayed call runs."""
    names, last = [], twins.model.layers[-1]
    note = torch.compiler.disable(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    with last.register_forward_pre_hook(lambda *_: sys.setprofile(note)), last.register_forward_hook(stop_profiling):
        twins.model(*args or (torch.randn(3, WIDTH),))
    return names


def stop_profiling(*_):
    sys.setprofile(None)


def has_wrappers(twins, *args):
    return "_fn" in python_calls(twins, *args)  # That of torch.compiler.disable, around every compiled graph.


def like_intels(graph, inputs):
    """The whole graph is one recipe, and the inputs come in a list that is then emptied."""
    outer = fx.Graph()
    box = outer.placeholder("input_list", type_expr=list)
    arguments = tuple(fx.Proxy(box)[index].node for index in range(len(inputs)))
    outer.call_function(lambda inputs: inputs.clear(), (box,))
    results = fx.Proxy(outer.call_module("recipe", arguments))
    outer.output([results[index].node for index in range(len(graph.graph.output_node().args[0]))])
    module = fx.GraphModule({"recipe": graph}, outer)

    def wrapper(arguments):
        return module.forward(arguments)

    wrapper._boxed_call = True
    return wrapper


ATEN = aot_autograd(fw_compiler=lambda graph, inputs: make_boxed_func(graph.forward))
INTEL = aot_autograd(fw_compiler=like_intels, keep_inference_input_mutations=True)


@pytest.mark.parametrize("container", [tuple, list, lambda tensors: dict(enumerate(tensors))])
def test_many_weights_go_to_their_recipe_as_one_slice(container):
    class Experts(Layer):
        def __init__(self):
            super().__init__()
            self.experts = container(torch.randn(12, WIDTH).clone() for _ in range(12))

        def forward(self, x):
            self.scale = 2  # Without a store, torch 2.7 makes code that is replayed as it is.
            for index in range(1, 11):
                x = x * 0.5 + self.experts[index][index]
            return self.linear(x)

    twins = Twins(Experts, backend=INTEL).learn()
    calls = python_calls(twins)
    assert (calls.count("_fn"), calls.count("wrapper")) == (0, 0)
    if container in (tuple, list):
        assert calls.count("_items") == 1

    twins.change(lambda layer: setattr(layer, "experts", container(torch.randn(12, WIDTH) for _ in range(12))), [2])
    assert twins.step() == 2
    original(twins.model.layers[2]).experts = container(torch.randn(12, WIDTH) for _ in range(9))
    with pytest.raises(LookupError):
        twins.model(torch.randn(3, WIDTH))


def test_views_of_views_and_symbolic_sizes():
    def forward(self, x):
        self.scale = 2
        return (x + self.shift).view(-1).view(2, -1).view(len(x), -1) * len(x)

    twins = Twins(computing(forward), backend=ATEN, dynamic=True)
    for rows in (3, 5):
        twins.learn(lambda rows=rows: (torch.randn(rows, WIDTH),))
    assert not has_wrappers(twins)


def test_a_view_with_no_dimensions():
    def forward(self, x):
        self.scale = 2
        return x + self.shift.sum(0, keepdim=True).view(())

    assert not has_wrappers(Twins(computing(forward), backend=ATEN).learn())


def writing_to_its_input(self, x):
    self.scale = 2
    self.shift.add_(1)
    return x + self.shift


def test_wrappers_that_write_to_an_input_are_kept():
    backend = aot_autograd(fw_compiler=like_intels, keep_inference_input_mutations=False)
    assert has_wrappers(Twins(computing(writing_to_its_input), backend=backend).learn())


def test_a_graph_that_writes_to_an_input_itself_needs_none():
    assert not has_wrappers(Twins(computing(writing_to_its_input), backend=INTEL).learn())


def test_wrappers_that_switch_autocast_off_are_kept():
    with torch.autocast("cpu"):
        assert has_wrappers(Twins(computing(lambda self, x: self.linear(x).float()), backend=ATEN).learn())


def test_wrappers_that_count_writes_for_autograd_are_kept():
    with torch.inference_mode(False), torch.no_grad():
        twins, x = Twins(computing(writing_to_its_input), backend=INTEL), torch.randn(3, WIDTH)
        with torch.inference_mode():
            for _ in range(6):
                twins.step_apart(lambda: twins.model(x), lambda: twins.twin(x))
        version = twins.model.layers[2].shift._version
        for _ in range(6):
            twins.step(x)

        assert twins.model.layers[2].shift._version >= version + 6
        assert has_wrappers(twins)


def test_a_backend_that_does_more_than_pass_on_is_kept():
    runs = []

    def backend(graph, inputs):
        return lambda *arguments: runs.append(1) or graph.forward(*arguments)

    twins = Twins(backend=backend).learn()
    runs.clear()
    assert (twins.step(), len(runs)) == (2, 6)


def test_a_backend_that_hands_over_other_arguments_is_kept():
    def backend(graph, inputs):
        return lambda x, y: graph.forward(y, x)

    Twins(computing(lambda self, x: x - self.shift), backend=backend).learn()


def test_a_graph_that_was_edited_after_its_code_was_made():
    def backend(graph, inputs):
        forward = fx.GraphModule(graph, graph.graph).forward
        graph.graph.find_nodes(op="call_function", target=torch.add)[0].target = torch.sub
        return forward

    Twins(computing(lambda self, x: torch.add(x, self.shift)), backend=backend).learn()


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
            return result * 2 if function is torch.add else result


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo itself applies the subclass twice")
def test_a_subclass_sees_each_operator_once():
    class Tagged(Layer):
        def __init__(self):
            super().__init__()
            self.tagged = torch.randn(WIDTH).as_subclass(Doubling)

        def forward(self, x):
            return torch.add(x, self.tagged)

    assert not has_wrappers(Twins(Tagged).learn())


def storing(self, x, offset=1):
    self.last = x * 3
    return x + self.last + offset


def storing_a_list(self, x):
    self.last = [x * 3]
    return x + 1


def storing_a_global(self, x):
    global STORED
    STORED = x * 3
    self.last = Pair(STORED, x + 2)
    return x + 1


@pytest.mark.parametrize("forward", [storing, storing_a_list, storing_a_global])
def test_stores_are_repeated(forward):
    twins, x = Twins(computing(forward, last=None)).learn(), torch.randn(3, WIDTH)
    assert twins.step(x) == 2
    torch.testing.assert_close(twins.model.layers[2].last, twins.twin.layers[2].last, rtol=0, atol=0)
    if forward is storing_a_global:
        twins.model(x + 1)
        assert STORED is twins.model.layers[2].last.first


def test_a_store_to_a_closure_is_repeated():
    last = None

    def forward(self, x):
        nonlocal last
        last = x + self.shift
        return last

    twins = Twins(computing(forward)).learn()
    assert twins.model(torch.randn(3, WIDTH)) is last


def test_a_list_that_is_stored_and_returned_stays_one_list():
    class Listing(Model):
        def forward(self, x):
            return [layer(x) for layer in self.layers]

    def forward(self, x):
        self.last = [x + self.shift]
        return self.last

    twins = Twins(computing(forward, last=None), model=Listing).learn()
    assert twins.model(torch.randn(3, WIDTH))[2] is twins.model.layers[2].last


def test_each_layer_has_its_own_closure_and_keywords():
    def make():
        layer, bias = nn.Module(), torch.randn(WIDTH)
        layer.forward = lambda x, *, gain: x * gain + bias
        return layer

    twins, gain = Twins(make), torch.randn(WIDTH)
    assert [twins.step(torch.randn(3, WIDTH), gain=gain) for _ in range(6)][-1] == 2


def test_a_layer_that_has_passed_its_guards_needs_no_wrappers_either():
    twins, names = Twins(computing(storing, last=None), backend=INTEL).learn(), []
    sys.setprofile(torch.compiler.disable(lambda frame, event, _: names.append(frame.f_code.co_name)))
    try:
        twins.model(torch.randn(3, WIDTH))
    finally:
        sys.setprofile(None)
    assert "_stand_in" in names
    assert "wrapper" not in names
