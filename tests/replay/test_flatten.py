"""Graphs that are replayed as a flat list of calls, and those that must keep their wrappers."""

import contextlib
import operator
import sys

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from tests.replay.stacks import WIDTH, Twins, computing

CALLS = [0]


def like_intels(graph, inputs):
    """The graph takes its inputs out of one list, and empties it."""
    first, *_ = placeholders = [node for node in graph.graph.nodes if node.op == "placeholder"]
    with graph.graph.inserting_before(first):
        box = graph.graph.placeholder("input_list", type_expr=list)
        for index, node in enumerate(placeholders):
            node.replace_all_uses_with(graph.graph.call_function(operator.getitem, (box, index)))
        graph.graph.call_function(lambda x: x.clear(), (box,))
    for node in placeholders:
        graph.graph.erase_node(node)
    graph.recompile()

    def wrapper(args):
        return graph.forward(args)

    wrapper._boxed_call = True
    return wrapper


def boxed(graph, inputs):
    return make_boxed_func(graph.forward)


def counting(graph, inputs):
    def run(*args):
        CALLS[0] += 1
        return graph.forward(*args)

    return run


def is_flat(twins, x):
    files = set()
    sys.setprofile(torch.compiler.disable(lambda frame, event, value: files.add(frame.f_code.co_filename)))
    try:
        twins.model(x)
    finally:
        sys.setprofile(None)
    return "<replayed graph>" in files


def varied(self, x):
    rows = x.shape[0]
    y = torch.cat([*self.experts, x, self.experts[0]]).to(dtype=torch.float64, device="cpu").softmax(dim=0)
    y = y.view(-1).view(2, -1).view(-1, WIDTH)[1 : rows + 1].float()
    self.cache.index_copy_(0, torch.tensor([1]), y[:1] + self.cache[1:])
    return nn.functional.gelu(self.linear(y), approximate="tanh") * rows + self.cache.sum()


def make_twins(forward=varied, **options):
    experts = tuple(torch.randn(1, WIDTH) for _ in range(20))
    return Twins(computing(forward, experts=experts, cache=torch.zeros(2, WIDTH)), **options)


@pytest.mark.parametrize(
    "backend",
    [
        "eager",
        aot_autograd(fw_compiler=like_intels, keep_inference_input_mutations=True),
        aot_autograd(fw_compiler=boxed, keep_inference_input_mutations=True),
    ],
    ids=["eager", "like Intel's", "boxed"],
)
def test_a_flat_graph_gives_the_guarded_results_in_each_bucket(backend):
    twins = make_twins(backend=backend, dynamic=True)
    with torch.inference_mode():
        for rows in (3, 5):
            twins.learn(lambda rows=rows: (torch.randn(rows, WIDTH),))
        assert is_flat(twins, torch.randn(3, WIDTH))


def writes_a_cache(self, x):
    self.cache.add_(x[:2])
    return x + self.cache.sum()


@pytest.mark.parametrize(
    ("forward", "backend", "mode"),
    [
        (writes_a_cache, aot_autograd(fw_compiler=boxed), contextlib.nullcontext),
        (writes_a_cache, counting, contextlib.nullcontext),
        (writes_a_cache, "eager", lambda: torch.autocast("cpu", torch.bfloat16)),
        (writes_a_cache, "eager", lambda: torch.inference_mode(False)),
    ],
    ids=["torch writes the input", "the backend does more", "autocast", "no inference mode"],
)
def test_wrappers_that_may_do_something_stay(forward, backend, mode):
    twins = make_twins(forward, backend=backend)
    with torch.inference_mode(), mode(), torch.no_grad():
        twins.learn()
        assert not is_flat(twins, torch.randn(3, WIDTH))


def test_a_subclass_sees_each_operator_as_often_as_under_guards():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                result = function(*args, **kwargs or {})
                return result * 2 if function is torch.add else result

    bias = torch.randn(WIDTH).as_subclass(Doubling)
    twins = Twins(computing(lambda self, x: torch.add(x, bias)), depth=1)
    with torch.inference_mode():
        for _ in range(6):
            twins.step()
