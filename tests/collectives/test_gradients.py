"""A backward pass that reaches a collective fails, whatever the mode, the dtype or the size of the group."""

import itertools

import pytest
import torch
import torch.distributed as dist

import hpu_tp
from tests.collectives.scheduling.support import MODES, assert_same, communicator, data, device, on_ranks, shards


def in_a_block(comm, x):
    with comm.gathered([x]) as (result,):
        return result


CALLS = {
    "all_reduce": lambda comm, x: comm.all_reduce(x),
    "all_reduce_": lambda comm, x: comm.all_reduce_(x),
    "all_reduce_ seen through its operand": lambda comm, x: (comm.all_reduce_(x[:1]), x)[1],
    "all_reduce_donated": lambda comm, x: comm.all_reduce_donated(x),
    "all_reduce_many": lambda comm, x: comm.all_reduce_many([x.detach(), x])[1],
    "all_gather": lambda comm, x: comm.all_gather(x),
    "all_gather_many": lambda comm, x: comm.all_gather_many([x])[0],
    "gathered": in_a_block,
    "reduce_scatter": lambda comm, x: comm.reduce_scatter(x),
    "all_to_all": lambda comm, x: comm.all_to_all(x),
    "all_to_all_then_all_gather": lambda comm, x: comm.all_to_all_then_all_gather(x, comm),
    "broadcast": lambda comm, x: comm.broadcast(x),
    "narrowed all_reduce": lambda comm, x: comm.activations.all_reduce(x),
    "narrowed all_reduce_": lambda comm, x: comm.activations.all_reduce_(x),
}


@on_ranks("gloo 2", "lazy 2")
def test_no_gradient_is_silently_wrong():
    alone, _ = dist.new_subgroups(1)
    comms = [*(communicator(mode, wire="bf16") for mode in MODES), communicator(group=alone)]
    for comm, dtype, call in itertools.product(comms, (torch.float32, torch.float16, torch.float64), CALLS.values()):
        weight = data(comm.rank, (2, 2), dtype).to(device()).requires_grad_()
        result = call(comm, weight * 2)
        with torch.no_grad():
            assert_same(result, call(comm, weight * 2))
        with pytest.raises(hpu_tp.HpuTpError, match="has no gradient"):
            result.sum().backward()
        assert weight.grad is None


@on_ranks("gloo 2", "lazy 2")
def test_a_parameter_takes_new_values_and_still_learns():
    for mode in MODES:
        weight = torch.nn.Parameter(data(dist.get_rank(), (3,)).to(device()))
        communicator(mode).all_reduce_(weight)
        weight.pow(2).sum().backward()
        assert_same(weight.grad, 2 * sum(shards((3,))), mode)


@on_ranks("gloo 2", "lazy 2")
def test_autograd_notices_that_a_saved_tensor_was_overwritten():
    for mode, method in itertools.product(MODES, ("all_reduce_", "broadcast")):
        weight, x = torch.ones(2).to(device()).requires_grad_(), torch.ones(2).to(device())
        product = weight * x
        getattr(communicator(mode), method)(x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.sum().backward()


@on_ranks("gloo 2")
def test_a_function_can_define_the_gradient():
    comm = communicator()

    class Sum(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: comm.all_reduce(x))
        backward = staticmethod(lambda ctx, gradient: comm.all_reduce(gradient))

    x = torch.ones(2, requires_grad=True)
    (Sum.apply(x) * (comm.rank + 1)).sum().backward()
    assert x.grad.tolist() == [3, 3]
