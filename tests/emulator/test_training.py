"""Modules, autograd and optimizers on the device."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.emulator.support import Cases, launches_of, mark_step, ready, same, values

cases = Cases(modes=("grad",))


@cases.add
def a_deep_copy_keeps_the_gradient_and_attributes():
    x = ready(3).requires_grad_()
    (x * x).sum().backward()
    x.shard_of = [0, 2]
    twin = copy.deepcopy(x)
    assert same(twin.grad, 2 * values(0, 3)) and twin.shard_of == [0, 2]


@cases.add
def modules_keep_their_parameters():
    class Sharded(nn.Parameter):
        pass

    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = weight = model[0].weight
    model.to("hpu")
    assert model[0].weight is model[1].weight is weight and weight.device.type == "hpu"
    model.load_state_dict({"0.weight": values(0, 5, 3), "1.weight": values(0, 5, 3)})
    assert same(copy.deepcopy(model)[1].weight.detach(), values(0, 5, 3))
    weight.data = ready(5, 3) + 1
    assert same(model.cpu()[0].weight.detach(), values(0, 5, 3) + 1)
    assert type(Sharded(ready(2), requires_grad=False)) is Sharded


@cases.add
def a_view_made_in_inference_mode_of_a_normal_tensor_works():
    weight = ready(2, 3)
    with torch.inference_mode():
        assert same(weight.t()[1:] + 1, values(0, 2, 3).t()[1:] + 1)


@cases.each({"sgd": (torch.optim.SGD,), "adamw": (torch.optim.AdamW,)})
def training_matches_eager(optimizer_class):
    def train(device):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Embedding(7, 4), nn.Conv1d(3, 3, 1, bias=False), nn.BatchNorm1d(3), nn.Linear(4, 4), nn.GELU()
        ).to(device)
        optimizer = optimizer_class(model.parameters(), lr=0.01)
        ids = values(0, 2, 3, dtype=torch.int64).to(device)
        for _ in range(3):
            optimizer.zero_grad()
            hidden = model(ids) * 1
            hidden[:, 0].mul_(2)
            logits = hidden @ model[0].weight.t() + (hidden @ model[3].bias)[..., None] * ids[..., None].sin().cumsum(0)
            F.cross_entropy(logits.flatten(0, 1), ids.flatten()).backward()
            optimizer.step()
            mark_step()
        return {name: tensor.cpu() for name, tensor in model.state_dict().items()}

    torch.testing.assert_close(train("hpu"), train("cpu"))


@cases.each({"reentrant": (True,), "not reentrant": (False,)})
def an_activation_checkpoint_draws_the_same_mask_again(reentrant):
    x = torch.ones(64, device="hpu", requires_grad=True)
    y = checkpoint(F.dropout, x, use_reentrant=reentrant)
    y.sum().backward()
    assert same(x.grad, y.detach().cpu()) and set(y.tolist()) == {0, 2}


@cases.add
def saved_tensors_are_live():
    x = ready(3).requires_grad_()
    loss = x.exp().sum()
    mark_step()
    assert launches_of(lambda: (loss.backward(), mark_step())) == 1
    torch.testing.assert_close(x.grad.cpu(), values(0, 3).exp())


@pytest.mark.parametrize("name", cases)
def test_on_ranks(name):
    cases.check(sys.modules[__name__], name)
