"""Eight ranks as DeepSpeed lays them out: TP groups {0,1}, {2,3}, ... cross EP groups {0,2,4,6} and {1,3,5,7}."""

import pytest
import torch
import torch.distributed as dist

import hpu_tp
from hpu_tp import bridge
from hpu_tp.collectives.scheduling.crossing import default_chunks
from hpu_tp.errors import InputError
from tests.collectives.scheduling.support import COUNTING, assert_same, communicator, device, launches_of, shards
from tests.ranks import run_on_ranks

# (shape, dtype, dim, chunks)
CASES = [
    ((4, 9, 3), torch.bfloat16, 1, 4),
    ((8, 5), torch.float32, 0, 3),
    ((4, 7), torch.float16, -1, 2),
    ((4, 3, 3), torch.float8_e4m3fn, 1, 2),
    ((4, 5), torch.bool, 1, 2),
    ((4, 3), torch.int16, 0, 2),
    ((4,), torch.int64, 0, 50),
    ((4, 2, 2), torch.float32, 2, None),
    ((4, 0), torch.float32, 1, 2),
]


def crossing_groups():
    size, rank = dist.get_world_size(), dist.get_rank()
    pairs = [dist.new_group([first, first + 1]) for first in range(0, size, 2)]
    strided = [dist.new_group(list(range(first, size, 2))) for first in (0, 1)]
    return strided[rank % 2], pairs[rank // 2]


def expected_result(everyone, dim):
    peers, row = len(everyone) // 2, dist.get_rank() // 2
    return torch.cat([torch.cat([x.tensor_split(peers)[row] for x in everyone[column::2]]) for column in (0, 1)], dim)


def check_values_and_count():
    groups, counts = crossing_groups(), {}
    for mode in ("off", "safe", "auto"):
        ep, tp = (communicator(mode, group) for group in groups)
        for shape, dtype, dim, chunks in CASES:
            everyone = shards(shape, dtype)
            result = ep.all_to_all_then_all_gather(everyone[dist.get_rank()].to(device()), tp, dim, chunks)
            assert_same(result, expected_result(everyone, dim), (mode, dtype))
        if bridge.state() is bridge.State.LAZY_COLLECTIVES:
            check_replays(ep, tp)
        if bridge.state() in (bridge.State.LAZY, bridge.State.LAZY_COLLECTIVES):
            counts[mode] = [
                count(ep, tp, chunks, dtype) for dtype in (torch.bfloat16, torch.float16) for chunks in (1, 3)
            ]
    with pytest.raises(InputError, match="into 0 chunks"):
        ep.all_to_all_then_all_gather(torch.ones(4, 2), tp, chunks=0)
    with pytest.raises(InputError, match="pad it to a multiple"):
        ep.all_to_all_then_all_gather(torch.ones(3, 2), tp)
    return counts


def check_replays(ep, tp):
    class Exchange(torch.nn.Module):
        def forward(self, x):
            return ep.all_to_all_then_all_gather(x + 1, tp, 1, 3) * 2

    model = bridge.wrap_in_hpu_graph(hpu_tp.optimize(Exchange()), disable_tensor_cache=True)
    for scale in (1, 2):
        everyone = [x * scale for x in shards((4, 7))]
        assert_same(model(everyone[dist.get_rank()].to("hpu")), (expected_result(everyone, 1) + 1) * 2)


def count(ep, tp, chunks, dtype):
    """With the producer pending. Joining the chunks is part of the next launch, so the result is dropped."""
    x = torch.ones(4, 6, dtype=dtype).to("hpu")
    return launches_of(lambda: ep.all_to_all_then_all_gather(x + 1, tp, 1, chunks).shape)


def test_eight_gloo_ranks_get_the_bits_of_the_serial_form():
    assert run_on_ranks(check_values_and_count, 8, emulate=False) == [{}] * 8


def test_any_number_of_chunks_takes_two_launches_after_the_break_that_safe_keeps():
    expected = {"off": [2, 2, 2, 2], "safe": [3, 3, 3, 3], "auto": [2, 2, 2, 2]}
    assert run_on_ranks(check_values_and_count, 8, env=COUNTING) == [expected] * 8


def test_without_lazy_collectives_k_chunks_take_at_most_k_plus_1_launches():
    counts = run_on_ranks(check_values_and_count, 4, env=COUNTING | {"PT_HPU_ENABLE_LAZY_COLLECTIVES": "false"})
    assert counts == [{"off": [1, 1, 2, 2], "safe": [1, 1, 2, 4], "auto": [1, 1, 2, 4]}] * 4


@pytest.mark.parametrize(("size", "chunk_bytes", "chunks"), [(199, 100, 1), (300, 100, 3), (9999, 100, 8), (999, 0, 1)])
def test_only_large_payloads_are_cut(size, chunk_bytes, chunks):
    assert default_chunks(torch.empty(size, dtype=torch.uint8), chunk_bytes) == chunks
