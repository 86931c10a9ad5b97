import pytest
import torch

import hpu_tp
from hpu_tp import bridge
from hpu_tp.errors import InputError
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

MIXED = [
    ((3, 4), torch.bfloat16),
    ((3, 2), torch.int64),
    ((0, 2), torch.float32),
    ((5,), torch.float32),
    ((), torch.float16),
    ((3, 1), torch.bool),
    ((1, 3), torch.float8_e4m3fn),
    ((2, 2), torch.int32),
    ((3,), torch.int16),
]


@on_ranks()
def test_gathers_equal_concatenation():
    for mode in MODES:
        comm = communicator(mode)
        # The last tensor is too large to be packed on the host.
        for cases, dim in ((MIXED, 0), (MIXED, -1), ([*MIXED, ((200, 200), torch.float32)], 0), ([], 0)):
            everyone = [shards(*case) for case in cases]
            results = comm.all_gather_many([each[comm.rank].to(device()) for each in everyone], dim)
            for result, each in zip(results, everyone, strict=True):
                assert_same(result, torch.cat([torch.atleast_1d(x) for x in each], dim), (mode, each[0].dtype))


@on_ranks()
def test_sums_have_the_bits_of_single_sums_and_spare_their_inputs():
    for mode in MODES:
        comm = communicator(mode)
        originals = [data(comm.rank, *case) for case in MIXED]
        tensors = [x.to(device(), copy=True) for x in originals]
        for result, x, original in zip(comm.all_reduce_many(tensors), tensors, originals, strict=True):
            assert_same(x, original)
            assert_same(result, comm.all_reduce(x), (mode, x.dtype))
            if x.dtype in (torch.int64, torch.float32):
                torch.testing.assert_close(result.cpu(), sum(shards(x.shape, x.dtype)))


@on_ranks()
def test_inputs_may_share_memory_be_strided_and_be_overwritten_at_once():
    for mode in MODES:
        comm = communicator(mode)
        everyone = [x.float() for x in shards((4, 6), torch.int8)]
        x = everyone[comm.rank].to(device()) + 0
        sums = comm.all_reduce_many([x, x, x.t(), x[1, ::2]])
        total = sum(everyone)
        for result, expected in zip(sums, [total, total, total.t(), total[1, ::2]], strict=True):
            assert_same(result, expected, mode)
        if bridge.state() in (bridge.State.ABSENT, bridge.State.LAZY_COLLECTIVES):
            whole, column = comm.all_gather_many([x, x[:, 1]])
            x.zero_()
            bridge.mark_step()
            assert_same(whole, torch.cat(everyone), mode)
            assert_same(column, torch.cat(everyone)[:, 1], mode)


@on_ranks("lazy 2")
def test_a_group_takes_one_launch():
    tensors = [data(0, (4, 3), dtype).to("hpu") for dtype in (torch.bfloat16, torch.int64, torch.float32, torch.bool)]
    floats = [tensors[0], tensors[2], tensors[2]]
    # mode: launches of the gathers and the sums, with nothing pending and then with their producers pending
    for mode, expected in {"off": [5, 5, 4, 4], "safe": [2, 2, 2, 2], "auto": [1, 1, 1, 1]}.items():
        comm = communicator(mode)
        counts = [
            launches_of(lambda: method([x * x for x in inputs] if pending else inputs))  # noqa: B023
            for method, inputs in ((comm.all_gather_many, tensors), (comm.all_reduce_many, floats))
            for pending in (False, True)
        ]
        assert counts == expected, (mode, counts)


@on_ranks("lazy 2")
def test_the_analyzer_stops_advising_a_shared_launch_once_it_is_shared():
    comm, x = communicator("auto"), data(0, (4,)).to("hpu")
    for gather, expected in ((lambda xs: list(map(comm.all_gather, xs)), ["share-launch"]), (comm.all_gather_many, [])):
        with hpu_tp.analyze() as analysis:
            gather([x + 1, x + 2])
        assert [chance.rule for chance in analysis.report().opportunities] == expected


class Layers(torch.nn.Module):
    def __init__(self, comm):
        super().__init__()
        self.comm = comm

    def forward(self, x):
        results = []
        for layer in range(3):
            with self.comm.gathered([x + layer, x * layer]) as (first, second):
                with self.comm.gathered([x - layer, x]) as (inner, _):
                    results.append(inner * 1)
                results += [first * 1, second * 1]  # Still pending when the next layer's gather is issued.
        return results


@on_ranks("gloo 2", "lazy 2", "lazy 4", "direct 2", "eager 2")
def test_shared_buffers_never_overwrite_a_result_in_use():
    for mode in MODES:
        model = Layers(communicator(mode))
        if bridge.state() is bridge.State.LAZY_COLLECTIVES:
            bridge.wrap_in_hpu_graph(hpu_tp.optimize(model), disable_tensor_cache=True)
        for scale in (1, 2, 3):
            everyone = [x * scale for x in shards((2, 3))]
            with torch.inference_mode(scale < 3):
                results = model(everyone[model.comm.rank].to(device()))
            whole = torch.cat(everyone)
            expected = [each for layer in range(3) for each in (whole - layer, whole + layer, whole * layer)]
            for result, each in zip(results, expected, strict=True):
                assert_same(result, each, mode)


@on_ranks("lazy 2", "lazy 4")
def test_layers_share_their_buffers():
    from hpu_tp.tracing.groups import intercept_collectives

    outputs = []

    def keep_output(call, issue):
        outputs.extend(call.outputs)
        return issue()

    model = bridge.wrap_in_hpu_graph(Layers(communicator("auto")), disable_tensor_cache=True)
    with intercept_collectives(keep_output):
        model(data(0, (2, 3)).to("hpu"))
    assert (len(outputs), len(set(map(id, outputs)))) == (12, 2)


@on_ranks("gloo 2")
def test_a_missing_dim_is_refused():
    with pytest.raises(InputError, match=r"shape \(3,\) has no dim 1"):
        communicator().all_gather_many([torch.ones(2, 2), torch.ones(3)], dim=1)
