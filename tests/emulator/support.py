"""What the emulator's tests share. The bridge is imported inside functions, since only the ranks have it."""

import contextlib
import functools
import gc
import traceback
import warnings

import torch
import torch.distributed as dist

from tests.ranks import run_on_ranks


def mark_step():
    import habana_frameworks.torch.core as htcore

    htcore.mark_step()


def launches():
    """The running total. Unlike `hpu_tp.bridge.launches`, it makes no step."""
    stats = dict(torch.hpu.metrics.metric_global("recipe_cache").stats())
    return stats["TotalHit"] + stats["TotalMiss"]


def launches_of(action):
    before = launches()
    kept = action()
    count = launches() - before
    del kept
    return count


def is_view(tensor):
    from habana_frameworks.torch import _hpu_C

    return _hpu_C.get_view_hash(tensor) != 0


def values(rank, *shape, dtype=torch.float32):
    """Small whole numbers that differ by position and by rank."""
    generator = torch.Generator().manual_seed(rank + 17)
    return torch.randint(0, 7, shape, generator=generator).to(dtype)


def ready(*shape, dtype=torch.float32):
    return values(dist.get_rank(), *shape, dtype=dtype).to("hpu")


def pending(*shape, dtype=torch.float32):
    return (ready(*shape) * 1).to(dtype)


def every_rank(*shape, dtype=torch.float32):
    return [values(rank, *shape, dtype=dtype) for rank in range(dist.get_world_size())]


def total(*shape, dtype=torch.float32):
    return sum(every_rank(*shape)).to(dtype)


def same(tensor, expected):
    tensor = tensor.cpu()
    return (tensor.shape, tensor.dtype) == (expected.shape, expected.dtype) and torch.equal(
        tensor.double(), expected.double()
    )


class Cases(dict):
    """Functions that assert on the ranks. They share one set of processes, and each is reported as its own test."""

    def __init__(self, nproc=1, modes=("grad", "inference"), **env):
        super().__init__()
        self.nproc, self.modes, self.env = nproc, modes, {"PT_HPU_ENABLE_CACHE_METRICS": "1", **env}
        self._failures = None

    def add(self, function):
        self[function.__name__] = function
        return function

    def each(self, table):
        def add_rows(function):
            for name, row in table.items():
                self[f"{function.__name__}[{name}]"] = functools.partial(function, *row)
            return function

        return add_rows

    def check(self, module, name):
        if self._failures is None:
            variable = next(key for key, value in vars(module).items() if value is self)
            self._failures = run_on_ranks(_run, self.nproc, module.__name__, variable, env=self.env)
        failures = [failure for on_rank in self._failures for failure in on_rank[name]]
        assert not failures, failures[0]


def _run(module, variable):
    cases = getattr(__import__(module, fromlist=[variable]), variable)
    warnings.filterwarnings("ignore", category=FutureWarning)
    failures = {name: [] for name in cases}
    gc.freeze()
    for mode in cases.modes:
        for name, case in cases.items():
            gc.collect()  # An earlier case's HPU graph would otherwise end this one's capture.
            try:
                with torch.inference_mode() if mode == "inference" else contextlib.nullcontext():
                    mark_step()
                    case()
                    torch.hpu.synchronize()
            except BaseException:
                failures[name].append(f"{mode} mode: {traceback.format_exc()}")
    return failures
