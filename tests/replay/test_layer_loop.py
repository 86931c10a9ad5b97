"""The short way to a model's compiled layers skips nothing that the long one does."""

import pickle

import pytest
import torch
from torch import nn

from hpu_tp.integrations.vllm.speedups.layer_loop import shorten_layer_loop
from tests.replay.stacks import Twins


@pytest.fixture
def twins():
    twins = Twins()
    shorten_layer_loop(twins.model)
    return twins.learn()


def test_only_a_slice_of_all_layers_is_the_list_itself(twins):
    layers = twins.model.layers
    assert layers[0:3] is layers
    for index in (slice(1, 3), slice(0, 2), slice(None, None, -1), slice(0, 3, 2)):
        assert list(layers[index]) == list(layers)[index]


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_on_the_wrapper_runs(twins, register):
    for model in (twins.model, twins.twin):
        getattr(model.layers[2], register)(lambda module, args, *output: (output or args)[0] + 1)
    assert twins.step() == 2


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_a_global_hook_runs(twins):
    with nn.modules.module.register_module_forward_hook(lambda module, args, output: output + 1):
        assert twins.step() == 0


def test_a_backward_hook_runs():
    with torch.inference_mode(False), torch.enable_grad():
        model, seen = Twins().model, []
        shorten_layer_loop(model)
        model.layers[2].register_full_backward_pre_hook(lambda *_: seen.append(1))
        model(torch.randn(3, 4)).sum().backward()
    assert seen == [1]


def test_the_model_can_still_be_pickled(twins):
    x = torch.randn(3, 4)
    assert torch.equal(pickle.loads(pickle.dumps(twins.model))(x), twins.twin(x))
