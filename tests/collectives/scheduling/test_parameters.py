import contextlib
import copy
import gc
import io
import itertools
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hpu_tp
from hpu_tp import bridge
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.tracing.groups import intercept_collectives, intercept_waits
from tests.collectives.scheduling.support import MODES, assert_same, communicator, data, device, launches_of, on_ranks

HOST_OVERLAPS = torch.__version__ >= "2.8"  # Before that, torch cannot count the aliases of a parameter.


class Net(nn.Module):
    """Its parameters are registered out of order. One is read outside its module, and one is never read."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.unused = nn.Parameter(torch.randn(1, 2, 3))
        self.last, self.borrowed, self.first = nn.Linear(6, 2), nn.Linear(5, 6, bias=False), nn.Linear(4, 5)
        self.to(device())

    def forward(self, x):
        return self.last(torch.cat([self.borrowed.weight]).mm(self.first(x).relu().t()).t())


def inputs(seed=0):
    return data(seed, (3, 4)).to(device())


def refreshed(mode="safe", bucket_bytes=100, warm=False):
    """A model whose broadcast from the last rank has started, and what that rank holds."""
    comm = communicator(mode, bucket_bytes=bucket_bytes)
    model = Net(comm.rank)
    broadcast = hpu_tp.ParameterBroadcast(model, comm, comm.size - 1)
    if warm:
        model(inputs())
    broadcast.start()
    return model, broadcast, Net(comm.size - 1)


def train(overlapped):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = Net()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.05, momentum=0.9)
    if overlapped:
        hpu_tp.ParameterBroadcast.after_steps_of(optimizer, model)
    comm, losses = communicator(), []
    for step in range(20):
        optimizer.zero_grad()
        loss = model(inputs(step * comm.size + comm.rank)).pow(2).mean()
        loss.backward()
        trained = [parameter for parameter in model.parameters() if parameter.grad is not None]
        for parameter, total in zip(trained, comm.all_reduce_many([each.grad for each in trained]), strict=True):
            parameter.grad = total / comm.size
        optimizer.step()
        losses.append(loss.detach())
    return [torch.stack(losses), *model.state_dict().values()]


@on_ranks("gloo 2", "gloo 4", "lazy 2", "lazy 4")
def test_twenty_sharded_steps_have_the_bits_of_the_blocking_form():
    blocking, overlapped = train(False), train(True)
    for pair in zip(overlapped, blocking, strict=True):
        assert_same(*pair)
    assert not torch.equal(blocking[-1].cpu(), Net().first.bias.cpu())


def reloaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file)


@on_ranks()
def test_every_way_of_reading_sees_the_new_values():
    readers = [
        lambda model: [model(inputs())],
        lambda model: list(model.state_dict().values()),
        lambda model: [torch.add(inputs()[0, 0], other=model.unused), model.first.bias.data, model.last.weight.T],
    ]
    if device() == "cpu":
        readers += [
            lambda model: list(copy.deepcopy(model).parameters()),
            lambda model: list(reloaded(model.state_dict(keep_vars=True)).values()),
            lambda model: [torch.compile(model, backend="eager")(inputs())],
        ]
    for mode, read in [(mode, readers[0]) for mode in MODES] + [("safe", read) for read in readers[1:]]:
        model, broadcast, expected = refreshed(mode)
        for got, each in zip(read(model), read(expected), strict=True):
            assert type(got) is type(each)
            assert_same(got, each, mode)
        broadcast.wait()


def scripted_double(x):
    return torch.jit.CompilationUnit("def double(x):\n    return x * 2\n").double(x)


BYPASSING_READS = {
    "tensor": torch.tensor,
    "new_tensor": torch.zeros(1).new_tensor,
    "as_tensor": lambda x: torch.as_tensor(x, dtype=torch.float16),
    "asarray": lambda x: torch.asarray(x, copy=True, requires_grad=False),
    "vmap": torch.vmap(lambda row: row * 2),
    "grad": torch.func.grad(lambda x: (x * x).sum()),
    "closure in grad": lambda x: torch.func.grad(lambda y: (y * x).sum())(torch.ones(5, 4).to(x.device)),
    "Parameter": nn.Parameter,
    "TorchScript": scripted_double,
}


@on_ranks("gloo 2", "lazy 2", "eager 2")
def test_reads_that_bypass_the_parameters_class_see_the_new_values():
    for (name, read), bucket_bytes in itertools.product(BYPASSING_READS.items(), (1, 1000)):
        model, broadcast, expected = refreshed(bucket_bytes=bucket_bytes)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            got, each = read(model.first.weight), read(expected.first.weight)
        assert type(got) is type(each), name
        assert_same(got.detach(), each.detach(), name)
        broadcast.wait()


@on_ranks("gloo 2", "lazy 2", "eager 2")
def test_older_views_see_the_new_values():
    comm = communicator()
    views = [lambda model: model.state_dict()["first.weight"], lambda model: model.first.weight.data[1:].t()]
    if bridge.state() is bridge.State.EAGER:
        del views[1]  # Unlike the eager bridge, the emulator gives a slice a storage of its own.
    reads = [lambda x: x + 1, lambda x: torch.tensor(x.tolist()), reloaded]
    for view_of, read in itertools.product(views, reads):
        model = Net(comm.rank)
        view, broadcast = view_of(model), hpu_tp.ParameterBroadcast(model, comm)
        broadcast.start()
        assert_same(read(view), read(view_of(Net(0))))
        broadcast.wait()


@on_ranks("gloo 2", "lazy 2")
def test_the_base_of_parameters_that_are_views_sees_the_new_values():
    comm = communicator()
    flat = data(comm.rank, (6,)).to(device())
    broadcast = hpu_tp.ParameterBroadcast(nn.ParameterList([flat[:2], flat[2:]]), comm)
    broadcast.start()
    assert_same(flat + 1, data(0, (6,)) + 1)
    broadcast.wait()


@on_ranks("gloo 2")
def test_no_dispatch_mode_or_hook_outlasts_the_first_forward_pass():
    model, _, _ = refreshed(bucket_bytes=1)
    assert torch._C._len_torch_dispatch_stack() == HOST_OVERLAPS
    model(inputs())  # It never reads `unused`.
    assert (torch._C._len_torch_dispatch_stack(), len(model._forward_hooks)) == (0, 0)


@on_ranks("gloo 2", "lazy 2")
def test_replaced_parameters_are_sent():
    for mode, by_name in itertools.product(MODES, (False, True)):
        comm, model = communicator(mode), Net(dist.get_rank())
        broadcast = hpu_tp.ParameterBroadcast(model, comm, dict.fromkeys(model.parameters(), 0) if by_name else 0)
        for seed, replacing_rank in ((5, 0), (6, 1)):
            if comm.rank in (0, replacing_rank):
                model.load_state_dict(Net(seed + comm.rank).state_dict(), assign=comm.rank == replacing_rank)
            broadcast.start()
            assert_same(model(inputs()), Net(seed)(inputs()), mode)


@on_ranks("gloo 2", "lazy 2")
def test_a_model_made_under_inference_mode_is_sent_and_read_outside_it():
    for mode, starts_inside in itertools.product(MODES, (False, True)):
        comm = communicator(mode)
        with torch.inference_mode():
            model = Net(comm.rank)
            broadcast = hpu_tp.ParameterBroadcast(model, comm)
        with torch.inference_mode(starts_inside):
            broadcast.start()
        for got, expected in zip(model.parameters(), Net(0).parameters(), strict=True):
            assert_same(got.detach(), expected.detach(), mode)
        broadcast.wait()


@on_ranks("gloo 2")
def test_a_replica_of_another_shape_is_refused():
    comm = communicator()
    broadcast = hpu_tp.ParameterBroadcast(nn.Linear(2 + comm.rank, 2), comm)
    with pytest.raises(HpuTpError, match="rank 1 differ from rank 0's") if comm.rank else contextlib.nullcontext():
        broadcast._agree()  # Rank 0 would go on to wait for the rank that has stopped.


@on_ranks("gloo 2", "lazy 2")
def test_parameters_of_any_dtype_and_layout_keep_their_place():
    def parameters(rank):
        values = [data(rank, (3,), torch.int8), data(rank, (2, 3), torch.bfloat16), data(rank, (4, 30)).t()]
        values += [data(rank, (0,)), data(rank, (40,)), data(rank, (3,), torch.int16), data(rank, ())]
        return nn.ParameterList(nn.Parameter(x.to(device()), requires_grad=False) for x in values)

    comm = communicator(bucket_bytes=100)
    model = parameters(comm.rank)
    older_views = [parameter.detach() for parameter in model]
    broadcast = hpu_tp.ParameterBroadcast(model, comm, {parameter: n % 2 for n, parameter in enumerate(model)})
    broadcast.start()
    broadcast.wait()
    for number, (view, parameter) in enumerate(zip(older_views, model, strict=True)):
        assert type(parameter) is nn.Parameter
        assert_same(view, parameters(number % 2)[number])


@on_ranks("gloo 2", "lazy 2")
def test_buckets_leave_in_order_of_use_and_are_awaited_at_it():
    sizes, waits = [], []

    def note(call, issue):
        sizes.append(call.inputs[0].numel())
        return issue()

    with intercept_collectives(note):
        model, broadcast, _ = refreshed(warm=True)
    assert sizes == [30, 25, 20]  # borrowed | first | last and unused
    if model.first.weight.is_cpu and not HOST_OVERLAPS:
        return
    with intercept_waits(lambda work, wait: waits.append(work) or wait()):
        model.zero_grad()
        assert [(x.shape, x.dtype, x.numel()) for x in model.first.parameters()][1] == ((5,), torch.float32, 5)
        assert waits == []
        model.first(inputs())
        assert len(set(waits)) == 1
        broadcast.wait()
        assert len(set(waits)) == 3


@on_ranks("gloo 2")
def test_ranks_that_use_parameters_in_other_orders_agree_on_buckets():
    class Branching(Net):
        def forward(self, x):
            return [each.sum() for each in list(self.parameters())[:: 1 if dist.get_rank() else -1]]

    model = Branching(dist.get_rank())
    broadcast = hpu_tp.ParameterBroadcast(model, communicator(bucket_bytes=100), 1)
    for _ in range(3):
        broadcast.start()
        assert model(None) == Branching(1)(None)


@on_ranks("lazy 2")
def test_a_graph_is_captured_and_replayed_on_the_new_values():
    comm = communicator(bucket_bytes=100)
    model = Net(comm.rank).requires_grad_(False)
    broadcast = hpu_tp.ParameterBroadcast(model, comm, 0)
    replay = bridge.wrap_in_hpu_graph(model, disable_tensor_cache=True).forward
    for seed in (5, 6, 7):
        if comm.rank == 0:
            model.load_state_dict(Net(seed).state_dict())
        broadcast.start()
        assert_same(replay(inputs()), Net(seed)(inputs()))


@on_ranks("lazy 2")
def test_launches_follow_the_buckets():
    # Each broadcast is a launch. So is the compute between two buckets' first uses, which is what lets them overlap.
    for mode, bucket_bytes, expected in (("off", 100, 6 + 1), ("safe", 100, 3 + 3), ("auto", 1000, 1 + 1)):
        model, broadcast, _ = refreshed(mode, bucket_bytes, warm=True)
        broadcast.wait()
        x = inputs()
        with torch.no_grad():
            launches = launches_of(lambda: (broadcast.start(), model(x)))  # noqa: B023
        assert launches == expected, (mode, launches)


@on_ranks("gloo 2")
def test_a_second_broadcast_of_the_model_does_not_hide_the_first():
    model, first, expected = refreshed()
    hpu_tp.ParameterBroadcast(model, communicator()).wait()
    assert_same(model(inputs()), expected(inputs()))
    first.wait()


@on_ranks("gloo 2", "lazy 2")
def test_a_model_outlives_its_broadcast_and_is_freed_with_buckets_in_flight():
    model, broadcast, expected = refreshed()
    del broadcast
    gc.collect()
    assert_same(model.first.weight, expected.first.weight)
    references = [weakref.ref(parameter) for parameter in model.parameters()]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None] * 6


@on_ranks("gloo 2")
def test_bad_owners_and_optimizers_are_refused():
    comm, model = communicator(), Net()
    with pytest.raises(InputError, match="owner 2 is not a rank"):
        hpu_tp.ParameterBroadcast(model, comm, 2)
    with pytest.raises(InputError, match="not a parameter of the model"):
        hpu_tp.ParameterBroadcast(model, comm, {torch.ones(1): 0})
    with pytest.raises(InputError, match="SGD is not a ZeroRedundancyOptimizer"):
        hpu_tp.ParameterBroadcast.after_steps_of(torch.optim.SGD(model.parameters()), model)
