"""Exact launches per mode. The stock figures are those that the bridge's source implies."""

import pytest
import torch
import torch.distributed as dist

import hpu_tp
from hpu_tp import bridge
from hpu_tp.tracing.recorder import Recorder
from tests.ranks import run_on_ranks

COUNTING = {"PT_HPU_ENABLE_CACHE_METRICS": "1"}
ISOLATE_BYTES = 1024

# name: (collective, operand, launches of off, safe, auto untraced, auto captured)
CASES = {
    "fresh": ("all_reduce_donated", lambda x: x @ x, (2, 2, 1, 1)),
    "view": ("all_reduce_donated", lambda x: (x @ x).view(-1), (3, 2, 1, 1)),
    "in place": ("all_reduce_donated", lambda x: (x @ x).masked_fill_(x > 0, 0), (2, 2, 1, 1)),
    "large and fresh": ("all_reduce_donated", lambda x: x.repeat(32, 1) @ x, (2, 2, 2, 1)),
    "large view": ("all_reduce_donated", lambda x: (x.repeat(32, 1) @ x).view(-1), (3, 2, 2, 2)),
    "fp16 and its cast back": ("all_reduce_donated", lambda x: (x @ x).half(), (3, 3, 2, 2)),
    "kept": ("all_reduce", lambda x: x @ x, (2, 2, 1, 1)),
    "kept view": ("all_reduce", lambda x: (x @ x).view(-1), (2, 2, 1, 1)),
    "gather": ("all_gather", lambda x: (x @ x).sum(0), (2, 2, 1, 1)),
    "scatter": ("reduce_scatter", lambda x: x @ x, (1, 2, 1, 1)),
    "exchange": ("all_to_all", lambda x: x @ x, (1, 2, 1, 1)),
    "broadcast and any copy back": ("broadcast", lambda x: x @ x, (2, 2, 2, 1)),
}


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def launches_of(model, x):
    result = model(x)
    before = bridge.launches()
    result = model(x)  # noqa: F841  (a result that nobody holds is never computed)
    return bridge.launches() - before


def count_all():
    x = torch.randn(4, 4, generator=torch.Generator().manual_seed(dist.get_rank())).to("hpu")
    counts = {name: [] for name in CASES}
    for mode, graphed in [("off", True), ("safe", True), ("auto", False), ("auto", True)]:
        comm = hpu_tp.Communicator(settings=hpu_tp.Settings(mode=mode, isolate_bytes=ISOLATE_BYTES))
        for name, (method, make, _) in CASES.items():
            collective = getattr(comm, method)
            model = hpu_tp.optimize(Call(lambda x, collective=collective, make=make: collective(make(x))))
            counts[name].append(
                launches_of(bridge.wrap_in_hpu_graph(model, disable_tensor_cache=True) if graphed else model, x)
            )
    return counts


@pytest.fixture(scope="module")
def counts():
    first, second = run_on_ranks(count_all, env=COUNTING)
    assert first == second
    return first


@pytest.mark.parametrize("name", CASES)
def test_launches_by_mode(counts, name):
    assert tuple(counts[name]) == CASES[name][2]


def isolating_ops_at_capture():
    comm = hpu_tp.Communicator(settings=hpu_tp.Settings(mode="auto"))
    x = torch.randn(4, 4).to("hpu")
    found = []
    for make in (lambda x: x @ x, lambda x: (x @ x).view(-1)):
        events = []
        recorder = Recorder(events.append, locate=lambda: 0)
        bridge.wrap_in_hpu_graph(hpu_tp.optimize(Call(lambda x, make=make: comm.all_reduce_donated(make(x)))))(x)
        recorder.close()
        found.append(sum(getattr(event, "op", None) == "mul" for event in events))
    return found


def test_the_first_capture_copies_only_operands_that_need_it():
    assert run_on_ranks(isolating_ops_at_capture) == [[0, 1], [0, 1]]


def branch_on(comm, x, branch):
    fresh = x * 3
    if branch == "reader":
        other = fresh * 2
        return comm.all_reduce(fresh) + other
    if branch == "convolution":
        return comm.all_reduce_donated(torch.nn.functional.conv2d(x, x[:, :, :1, :1]))
    return comm.all_reduce_donated(fresh.transpose(1, 2) if branch == "view" else fresh)


class Branching(torch.nn.Module):
    def __init__(self, comm):
        super().__init__()
        self.comm = comm

    def forward(self, x, branch):
        return branch_on(self.comm, x, branch)


def changing_input(rank, step):
    return torch.randint(-3, 4, (3, 3, 2, 4), generator=torch.Generator().manual_seed(2 * step + rank)).float()


BRANCHES = ["plain", "reader", "convolution", "view"] * 2


def take_other_branches(graphed):
    model = hpu_tp.optimize(Branching(hpu_tp.Communicator()))
    if graphed:
        bridge.wrap_in_hpu_graph(model, disable_tensor_cache=True, max_graphs=2)
    return [
        model(changing_input(dist.get_rank(), step).to("hpu"), branch).cpu() for step, branch in enumerate(BRANCHES)
    ]


@pytest.mark.parametrize("graphed", [False, True])
def test_auto_stays_right_when_a_later_step_takes_another_branch(graphed):
    results = run_on_ranks(take_other_branches, 2, graphed, env={"HPU_TP_MODE": "auto", "PT_HPU_ENABLE_SFG": "1"})
    for step, branch in enumerate(BRANCHES):
        inputs = [changing_input(rank, step) for rank in range(2)]
        for rank in range(2):
            expected = {
                "plain": sum(inputs) * 3,
                "reader": sum(inputs) * 3 + inputs[rank] * 6,
                "convolution": sum(torch.nn.functional.conv2d(x, x[:, :, :1, :1]) for x in inputs),
                "view": sum(inputs).transpose(1, 2) * 3,
            }
            assert torch.equal(results[rank][step], expected[branch]), (step, branch)


def calls_in_off_mode():
    import habana_frameworks.torch.core as htcore

    calls = []
    htcore.mark_step = lambda: calls.append("mark_step")
    dist.all_reduce = lambda tensor, group: calls.append(("all_reduce", tensor is view))
    view = torch.ones(4).to("hpu").view(2, 2)
    return hpu_tp.Communicator().all_reduce_donated(view) is view, calls


def test_off_makes_the_stock_calls():
    expected = (True, ["mark_step", ("all_reduce", True)])
    assert run_on_ranks(calls_in_off_mode, env={"HPU_TP_MODE": "off"}) == [expected, expected]
