"""SGLang's communicator, and the edits that docs/python.md gives for SGLang and for inline collectives."""

import re
import sys
import textwrap
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from hpu_tp import bridge
from hpu_tp.integrations.sglang import HpuCommunicator
from tests.ranks import run_on_ranks

MANUAL = Path(__file__).parents[2] / "docs" / "python.md"
COUNTING = {"PT_HPU_ENABLE_CACHE_METRICS": "1"}


def documented(heading, side):
    """One side, "-" or "+", of the diff under a heading."""
    diff = re.search(rf"^## {heading}.*?```diff\n(.*?)```", MANUAL.read_text(), re.DOTALL | re.MULTILINE)[1]
    return textwrap.dedent("\n".join(line[1:] for line in diff.splitlines() if line[:1] in (side, " ")))


def data(rank):
    return torch.randn(3, 4, generator=torch.Generator().manual_seed(rank))


def with_launches(action):
    x = data(dist.get_rank()).to("hpu")
    before = bridge.launches()
    result = action(x)
    launches = bridge.launches() - before
    return result.cpu(), launches


def use_as_sglang_does():
    names = {}
    exec(documented("SGLang", "+"), names)
    communicator = names["HpuCommunicator"](group=dist.group.WORLD)

    def reduce_in_place(x):
        doubled = x * 2
        communicator.all_reduce(doubled)
        return doubled

    return {
        "attributes": (communicator.disabled, communicator.world_size),
        "in place": with_launches(reduce_in_place)[0],
        "view": with_launches(lambda x: communicator.all_reduce((x * 2).view(4, 3)))[0],
        "gathered": [with_launches(lambda x, dim=dim: communicator.all_gather(x * 2, dim))[0] for dim in (0, -1)],
        "launches": with_launches(lambda x: communicator.all_reduce(communicator.all_reduce(x * 2) * 2) + 1)[1],
    }


@pytest.mark.parametrize(("mode", "launches_per_collective"), [("off", 2), ("safe", 2), ("auto", 1)])
def test_sglang_communicator(mode, launches_per_collective):
    a, b = 2 * data(0), 2 * data(1)
    for results in run_on_ranks(use_as_sglang_does, 2, env={"HPU_TP_MODE": mode, **COUNTING}):
        assert results["attributes"] == (False, 2)
        torch.testing.assert_close(results["in place"], a + b)
        torch.testing.assert_close(results["view"], (a + b).view(4, 3))
        torch.testing.assert_close(results["gathered"], [torch.cat([a, b], 0), torch.cat([a, b], -1)])
        assert results["launches"] == 2 * launches_per_collective + 1


def is_disabled():
    return HpuCommunicator(dist.group.WORLD).disabled


def test_sglang_communicator_is_disabled_without_the_bridge():
    assert run_on_ranks(is_disabled, 2, emulate=False) == [True, True]


def run_both_sides_of_the_inline_edit():
    results = []
    for side in "-+":
        module = types.ModuleType("layer")
        vars(module).update(torch=torch, dist=dist, htorch=sys.modules["habana_frameworks.torch"])
        exec(documented("TGI", side), vars(module))
        layer = module.RowLinear(data(dist.get_rank() + 2).to("hpu"), dist.group.WORLD)
        results.append(with_launches(layer))
    return results


def test_the_inline_edit_keeps_the_result_and_saves_a_launch():
    expected = data(0) @ data(2).T + data(1) @ data(3).T
    for before, after in run_on_ranks(run_both_sides_of_the_inline_edit, 2, env={"HPU_TP_MODE": "auto", **COUNTING}):
        torch.testing.assert_close([before[0], after[0]], [expected, expected])
        assert (before[1], after[1]) == (2, 1)
