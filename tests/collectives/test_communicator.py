"""One contract, held against every mode and every backend. Expected values come from eager PyTorch."""

import contextlib
import copy
import itertools
import pickle

import pytest
import torch

import hpu_tp
from hpu_tp import bridge
from hpu_tp.errors import InputError
from tests.ranks import run_on_ranks

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float64]
DTYPES += [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]


def data(rank, shape, dtype):
    """Small whole numbers sum exactly in any order. Wide integers go above 2^24, where fp32 rounds."""
    values = torch.randint(0, 4, shape, generator=torch.Generator().manual_seed(rank))
    if dtype is torch.bool:
        return values == 0
    return (values + 2**25 + 1 if dtype in (torch.int32, torch.int64) else values).to(dtype)


def written_through_views(x):
    buffer = torch.empty_like(x)
    buffer[:1] = x[:1]
    buffer[1:] = x[1:]
    return buffer


def convolved(x):
    weight = torch.arange(9.0).reshape(3, 3, 1, 1).to(x.device)
    return torch.nn.functional.conv2d(x, weight).relu()


def operands(size):
    """name: (shape, dtype, how the operand is made from an uploaded tensor)"""
    forms = {
        "materialised": ((size, 3), lambda x: x),
        "0-dim": ((), lambda x: x),
        "empty": ((0, size), lambda x: x),
        "odd": ((3,), lambda x: x),
        "view": ((3 * size,), lambda x: x.clone().view(size, 3)),
        "slice": ((size + 1, 5), lambda x: x[1:, 1:4]),
        "transposed": ((2 * size, 3, size), lambda x: x.clone().transpose(0, 2)),
    }
    cases = {f"{name} {dtype}": (shape, dtype, make) for (name, (shape, make)) in forms.items() for dtype in DTYPES}
    return cases | {
        "fresh": ((size, size), torch.float32, lambda x: x @ x),
        "in place": ((size, 3), torch.float32, lambda x: (x + 1).masked_fill_(x > 1, 0)),
        "written through views": ((size, 3), torch.float32, written_through_views),
        "convolved": ((size, 3, 2, 4), torch.float32, convolved),
    }


def total(shards):
    wide = torch.float64 if shards[0].is_floating_point() else torch.int64
    return torch.stack([shard.to(wide) for shard in shards]).sum(0).to(shards[0].dtype)


def expected_results(shards, rank):
    size, first = len(shards), shards[0]
    yield "all_reduce", (), total(shards)
    yield "all_reduce_donated", (), total(shards)
    yield "all_reduce_", (), total(shards)
    yield "broadcast", (size - 1,), shards[-1]
    for dim in range(-1, first.dim() - 1) or [0]:
        yield "all_gather", (dim,), torch.cat([torch.atleast_1d(shard) for shard in shards], dim)
    for dim in range(first.dim()):
        if first.shape[dim] % size == 0:
            yield "reduce_scatter", (dim,), total(shards).tensor_split(size, dim)[rank]
    if first.dim() and first.shape[0] % size == 0:
        yield "all_to_all", (), torch.cat([shard.tensor_split(size)[rank] for shard in shards])


def same(got, expected):
    return (got.dtype, got.shape) == (expected.dtype, expected.shape) and torch.equal(got.double(), expected.double())


@contextlib.contextmanager
def captured():
    graph = torch.hpu.HPUGraph()
    graph.capture_begin()
    with hpu_tp.step():
        yield
    graph.capture_end()


def failures_of(mode, surrounding):
    comm = hpu_tp.Communicator(settings=hpu_tp.Settings(mode=mode))
    device = "cpu" if bridge.state() is bridge.State.ABSENT else "hpu"
    failures, checked = [], 0
    for name, (shape, dtype, make) in operands(comm.size).items():
        shards = [make(data(rank, shape, dtype)) for rank in range(comm.size)]
        for method, arguments, expected in expected_results(shards, comm.rank):
            uploaded = data(comm.rank, shape, dtype).to(device)
            with surrounding():
                x = make(uploaded)
                result = getattr(comm, method)(x, *arguments)
            in_place = method in ("all_reduce_", "broadcast")
            may_differ = method == "all_reduce_donated" or name == "convolved"
            kept = result is x if in_place else may_differ or same(x.cpu(), shards[comm.rank])
            checked += 1
            if not (same(result.cpu(), expected) and x.shape == shards[0].shape and kept):
                failures.append(f"{method}{arguments} of {name}")
    return failures, checked


def failures_under_inference_mode(mode, surrounding):
    with torch.inference_mode():
        return failures_of(mode, surrounding)


STACKS = {
    "lazy collectives": {},
    "signal from graph": {"PT_HPU_ENABLE_SFG": "1"},
    "direct": {"PT_HPU_ENABLE_LAZY_COLLECTIVES": "false"},
    "eager": {"PT_HPU_LAZY_MODE": "0"},
    "gloo": None,
}


@pytest.mark.parametrize(
    ("stack", "mode", "size", "surrounding", "check"),
    [
        ("lazy collectives", "off", 2, hpu_tp.step, failures_of),
        ("lazy collectives", "safe", 2, hpu_tp.step, failures_under_inference_mode),
        ("lazy collectives", "auto", 2, captured, failures_of),
        ("signal from graph", "safe", 3, contextlib.nullcontext, failures_of),
        ("signal from graph", "auto", 2, hpu_tp.step, failures_of),
        ("signal from graph", "auto", 2, captured, failures_under_inference_mode),
        ("direct", "safe", 2, hpu_tp.step, failures_of),
        ("eager", "auto", 2, hpu_tp.step, failures_of),
        ("gloo", "safe", 1, hpu_tp.step, failures_of),
        ("gloo", "auto", 3, hpu_tp.step, failures_of),
        ("gloo", "off", 2, hpu_tp.step, failures_of),
    ],
)
def test_every_collective_is_right_for_every_operand(stack, mode, size, surrounding, check):
    for failures, checked in run_on_ranks(check, size, mode, surrounding, emulate=stack != "gloo", env=STACKS[stack]):
        assert failures == []
        assert checked == {1: 689, 2: 620, 3: 687}[size]  # The sizes divide different operands.


def reduce_aliased_and_reused(mode):
    comm = hpu_tp.Communicator(settings=hpu_tp.Settings(mode=mode))
    source = data(comm.rank, (4, 3), torch.float32).to("hpu")
    with captured():
        base = source + 1
        comm.all_reduce_(base[1:3])
        shard = source * 2
        gathered = comm.all_gather(shard, dim=0)
        shard.add_(5)
        bridge.mark_step()
    return base.cpu(), gathered.cpu()


@pytest.mark.parametrize("mode", ["safe", "auto"])
def test_aliases_see_an_in_place_sum_and_a_gathered_input_may_be_reused(mode):
    shards = [data(rank, (4, 3), torch.float32) for rank in range(2)]
    for rank, (base, gathered) in enumerate(run_on_ranks(reduce_aliased_and_reused, 2, mode)):
        expected = shards[rank] + 1
        expected[1:3] = (shards[0] + shards[1] + 2)[1:3]
        assert torch.equal(base, expected)
        assert torch.equal(gathered, torch.cat(shards) * 2)


def refusals():
    comm, x = hpu_tp.Communicator(), torch.zeros(3, 2)
    calls = [(comm.all_gather, x, 2), (comm.reduce_scatter, x, 0), (comm.all_to_all, x), (comm.broadcast, x, 2)]
    messages = []
    for method, *arguments in calls:
        with pytest.raises(InputError) as refusal:
            method(*arguments)
        messages.append(str(refusal.value))
    return messages


def test_bad_arguments_are_refused_before_any_rank_waits():
    wanted = ["has no dim 2", "pad it to a multiple of 2", "all_to_all cannot share", "use 0 to 1"]
    for part, message in zip(itertools.cycle(wanted), itertools.chain(*run_on_ranks(refusals, emulate=False))):
        assert part in message


def test_a_missing_process_group_is_named():
    with pytest.raises(InputError, match="init_process_group"):
        hpu_tp.Communicator()


def results_after_overwriting(device):
    comm, results = hpu_tp.Communicator(), []
    for collective in (comm.all_gather, comm.reduce_scatter, comm.all_to_all, lambda x: comm.all_gather_many([x])[0]):
        x = torch.tensor([3.0, 5.0]).to(device)
        result = collective(x)
        x.zero_()
        results.append(result.tolist())
    return results


@pytest.mark.parametrize("device", ["cpu", "hpu"])
def test_a_group_of_one_gives_results_of_their_own(device):
    assert run_on_ranks(results_after_overwriting, 1, device, emulate=device == "hpu") == [[[3, 5]] * 4]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_an_optimized_model_uses_its_own_weights(duplicate):
    original = hpu_tp.optimize(torch.nn.Linear(2, 2, bias=False))
    twin = duplicate(original)
    torch.nn.init.eye_(twin.weight)
    assert twin(torch.tensor([3.0, 4.0])).tolist() == [3, 4] != original(torch.tensor([3.0, 4.0])).tolist()
