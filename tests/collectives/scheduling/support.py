"""Starting ranks costs more than these checks do, so each backend's ranks start once and run all of them."""

import collections
import functools
import importlib
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import hpu_tp
from hpu_tp import bridge
from tests.ranks import RankFailedError, run_on_ranks

COUNTING = {"PT_HPU_ENABLE_CACHE_METRICS": "1"}
# name: (ranks, the emulator's flags or None for plain gloo)
BACKENDS = {
    "gloo 2": (2, None),
    "gloo 4": (4, None),
    "lazy 2": (2, {}),
    "lazy 4": (4, {"PT_HPU_ENABLE_SFG": "1"}),
    "direct 2": (2, {"PT_HPU_ENABLE_LAZY_COLLECTIVES": "false"}),
    "eager 2": (2, {"PT_HPU_LAZY_MODE": "0"}),
}
MODES = ("off", "safe", "auto")
_MODULES = ("test_grouped", "test_metadata", "test_wire", "test_parameters")
_checks = {}


def on_ranks(*backends):
    """Makes a test of a function that asserts on every rank of each of these backends, or else of all."""

    def register(check):
        name = f"{check.__module__}.{check.__name__}"
        _checks[name] = check, backends or tuple(BACKENDS)

        @pytest.mark.parametrize("backend", _checks[name][1])
        def test(backend):
            passed, failure = _outcome(backend)
            assert name in passed, failure

        return test

    return register


@functools.cache
def _outcome(backend):
    """The checks that all ranks passed. The first failure ends the rest, since it leaves the ranks out of step."""
    size, flags = BACKENDS[backend]
    with tempfile.TemporaryDirectory() as folder:
        failure = None
        try:
            run_on_ranks(_run_checks, size, backend, folder, emulate=flags is not None, env=COUNTING | (flags or {}))
        except (RankFailedError, TimeoutError) as error:
            failure = str(error)
        passes = collections.Counter(path.stem for path in Path(folder).iterdir())
    return {name for name, count in passes.items() if count == size}, failure


def _run_checks(backend, folder):
    for module in _MODULES:
        importlib.import_module(f"{__package__}.{module}")
    for name, (check, backends) in _checks.items():
        if backend in backends:
            check()
            Path(folder, f"{name}.{dist.get_rank()}").touch()


def device():
    return "cpu" if bridge.state() is bridge.State.ABSENT else "hpu"


def communicator(mode="safe", group=None, **settings):
    return hpu_tp.Communicator(group, hpu_tp.Settings(mode=mode, **settings))


def data(rank, shape, dtype=torch.float32):
    """Wide integers go above 2^24, where fp32 rounds."""
    generator = torch.Generator().manual_seed(rank)
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator).to(dtype)
    values = torch.randint(0, 30, shape, generator=generator)
    return values > 20 if dtype is torch.bool else (values + (2**25 + 1) * (dtype.itemsize >= 4)).to(dtype)


def shards(shape, dtype=torch.float32):
    return [data(rank, shape, dtype) for rank in range(dist.get_world_size())]


def assert_same(got, expected, case=None):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), case
    assert torch.equal(got.cpu().double(), expected.cpu().double()), case


def launches_of(function):
    """Its launches, which the analyzer must predict and find no fault with. Work that it leaves pending counts."""
    before = bridge.launches()
    with hpu_tp.analyze(nothing_pending=True) as analysis:
        result = function()
        bridge.mark_step()
    launches, report = bridge.launches() - before, analysis.report()
    del result
    assert report.findings == []
    assert report.launches.whole_run == launches
    return launches
