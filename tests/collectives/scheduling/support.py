"""Starting ranks costs more than these checks do, so they start once for each test module and backend."""

import collections
import contextlib
import functools
import importlib
import io
import runpy
import tempfile
from pathlib import Path
from unittest import mock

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
ROOT = Path(__file__).parents[3]
_checks = collections.defaultdict(list)


def on_ranks(*backends):
    """Makes a test of a function that asserts on every rank of each of these backends, or else of all."""

    def register(check):
        for backend in backends or BACKENDS:
            _checks[check.__module__, backend].append(check)

        @pytest.mark.parametrize("backend", backends or BACKENDS)
        def test(backend):
            passed, failure = _outcome(check.__module__, backend)
            assert check.__name__ in passed, failure

        return test

    return register


@functools.cache
def _outcome(module, backend):
    """The checks that all ranks passed. The first failure ends the rest, since it leaves the ranks out of step."""
    size, flags = BACKENDS[backend]
    with tempfile.TemporaryDirectory() as folder:
        failure = None
        try:
            env = COUNTING | (flags or {})
            run_on_ranks(_run_checks, size, module, backend, folder, emulate=flags is not None, env=env)
        except (RankFailedError, TimeoutError) as error:
            failure = str(error)
        passes = collections.Counter(path.stem for path in Path(folder).iterdir())
    return {name for name, count in passes.items() if count == size}, failure


def _run_checks(module, backend, folder):
    importlib.import_module(module)
    for check in _checks[module, backend]:
        check()
        Path(folder, f"{check.__name__}.{dist.get_rank()}").touch()


def run_example(name, *arguments):
    """What it prints on this rank, which must be one of as many as its own first lines ask for."""
    path = ROOT / "examples" / f"{name}.py"
    assert f"\nhpu-tp run --emulate --nproc {dist.get_world_size()} examples/{name}.py" in path.read_text()
    with (
        mock.patch("sys.argv", [str(path), *map(str, arguments)]),
        mock.patch("torch.distributed.init_process_group"),
        mock.patch("torch.distributed.destroy_process_group"),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(str(path), run_name="__main__")
    return printed.getvalue()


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
