import torch

import hpu_tp
from hpu_tp import bridge
from hpu_tp.tracing.groups import intercept_collectives
from tests.collectives.scheduling.support import (
    MODES,
    assert_same,
    communicator,
    data,
    device,
    launches_of,
    on_ranks,
    shards,
)


def every_collective(comm, sender, x):
    yield sender.all_reduce(x.clone())
    summed = x.clone()
    sender.all_reduce_(summed)
    yield summed
    yield sender.all_gather(x)
    yield sender.reduce_scatter(x)
    yield sender.all_to_all(x)
    yield sender.all_to_all_then_all_gather(x, comm, chunks=2)
    yield sender.all_to_all_then_all_gather(x, sender, chunks=2)
    yield from sender.all_reduce_many([x])
    yield from sender.all_gather_many([x])
    with sender.gathered([x]) as (gathered,):
        yield gathered.clone()


def sent_dtypes(results):
    dtypes = set()

    def note(call, issue):
        dtypes.update(x.dtype for x in call.inputs)
        return issue()

    with intercept_collectives(note):
        return list(results), dtypes


@on_ranks("gloo 2", "gloo 4", "lazy 2", "lazy 4", "direct 2", "eager 2")
def test_only_activations_are_narrowed_and_only_when_asked():
    x = data(torch.distributed.get_rank(), (4, 6)).to(device())
    exact, narrowing = communicator("auto"), communicator("auto", wire="bf16")
    expected = list(every_collective(exact, exact, x))
    for sender in (exact.activations, narrowing):
        results, dtypes = sent_dtypes(every_collective(exact, sender, x))
        assert dtypes == {torch.float32}
        for pair in zip(results, expected, strict=True):
            assert_same(*pair)
    results, dtypes = sent_dtypes(every_collective(exact, narrowing.activations, x))
    assert dtypes == {torch.bfloat16}
    largest = torch.stack(shards((4, 6))).abs().sum(0).max().item()
    for result, each in zip(results, expected, strict=True):
        # Each of a sum's steps rounds by at most half a unit in the last of bf16's 8 bits.
        torch.testing.assert_close(result.cpu(), each.cpu(), rtol=0, atol=exact.size * largest * 2**-8)


@on_ranks("gloo 2", "lazy 2")
def test_integers_and_mode_off_are_never_narrowed():
    comm = communicator(wire="bf16")
    everyone = shards((2, 3), torch.int64)
    x = everyone[comm.rank].to(device())
    results, dtypes = sent_dtypes(every_collective(comm, comm.activations, x))
    assert dtypes == {torch.int64}
    assert_same(results[0], sum(everyone))
    plain = communicator("off", wire="bf16")
    assert sent_dtypes(every_collective(plain, plain.activations, x.float()))[1] == {torch.float32}


@on_ranks("gloo 2", "lazy 2")
def test_autocast_changes_neither_the_wire_nor_the_result():
    for mode in MODES:
        comm = communicator(mode)
        for dtype, lower in ((torch.bfloat16, torch.float16), (torch.float32, torch.bfloat16)):
            x = data(comm.rank, (4, 6), dtype).to(device())
            expected = list(every_collective(comm, comm, x))
            with torch.autocast(device(), dtype=lower):
                results, dtypes = sent_dtypes(every_collective(comm, comm, x))
            assert dtypes == {dtype}, (mode, dtypes)
            for pair in zip(results, expected, strict=True):
                assert_same(*pair)


@on_ranks("lazy 2")
def test_bf16_halves_the_reported_bytes_at_no_more_launches():
    for dtype in (torch.float32, torch.float16):  # This bridge sums fp16 as fp32.
        x = data(0, (8, 16), dtype).to("hpu")
        for mode, launches in (("safe", 3), ("auto", 2)):
            for wire, expected in (("native", ("float32", 512)), ("bf16", ("bfloat16", 256))):
                sender = communicator(mode, wire=wire).activations
                assert launches_of(lambda: sender.all_reduce(x * x) + 1) == launches  # noqa: B023
                with hpu_tp.analyze() as analysis:
                    sender.all_reduce(x * x)
                    bridge.mark_step()
                assert [(row.wire_dtype, row.wire_bytes) for row in analysis.report().collectives] == [expected]


@on_ranks("lazy 2")
def test_fp16_stays_fp16_where_that_costs_no_more():
    comm = communicator(wire="bf16")
    everyone = shards((4,), torch.float16)
    assert_same(comm.activations.all_gather(everyone[comm.rank].to("hpu")), torch.cat(everyone))
