"""Times the two prices that hpu_tp pays for fewer launches, at MiniMax-M2's real width, as the batch grows."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear

from hpu_tp import bridge
from hpu_tp.analysis import costs
from hpu_tp.checks.bench.job import Job, Samples
from hpu_tp.checks.bench.results import differences
from hpu_tp.checks.bench.timing import MICROSECONDS, Trial, interleaved, timed
from hpu_tp.checks.bench.workloads import dtype_of
from hpu_tp.collectives.communicator import Communicator
from hpu_tp.settings import Settings

TOKENS = (1, 4, 16, 64, 256, 1024)


@torch.inference_mode()
def batches(job: Job) -> Samples:
    """Each price is the difference between two launches, one with the extra work and one without."""
    isolated = Communicator(settings=Settings()).operands.isolated
    full, shard = (_random(costs.qk_rows(tp), dtype_of(job)) for tp in (1, costs.DEFAULT_TP))
    pairs: dict[str, tuple[Callable[[Tensor], Tensor], ...]] = {
        "isolate": (lambda x: isolated(x + x), lambda x: x + x),
        "replicate": (lambda x: linear(x, full), lambda x: linear(x, shard)),
    }
    samples: Samples = {}
    for tokens in TOKENS:
        for price, (dearer, cheaper) in pairs.items():
            x = _random(tokens, torch.bfloat16 if price == "isolate" else dtype_of(job))
            taken = interleaved({"with": _launch(dearer, x), "without": _launch(cheaper, x)}, job.rounds)
            samples.setdefault(str(tokens), {})[price] = differences(taken["with"], taken["without"])
    return samples


def _random(rows: int, dtype: torch.dtype) -> Tensor:
    return torch.rand(rows, costs.HIDDEN).to(dtype).to("hpu")


def _launch(operation: Callable[[Tensor], Tensor], x: Tensor) -> Trial:
    """As a replayed graph, so that the time to record the ops does not count."""
    module = torch.nn.Module()
    module.forward = functools.partial(operation, x)
    graphed = bridge.wrap_in_hpu_graph(module)

    def replay() -> None:
        graphed()
        bridge.synchronize()

    return timed(replay, MICROSECONDS)
