"""Runs a function on forked ranks, under the launcher's bootstrap, and a supervisor whose clock the test moves."""

import contextlib
import os
import sys
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

from hpu_tp import emulator
from hpu_tp.launch.rank_main import run_supervised
from hpu_tp.launch.ranks import supervise
from hpu_tp.watchdog.diagnosis import dump
from hpu_tp.watchdog.supervisor import Supervisor
from tests.ranks import _context

SECONDS = 100
"""The supervisor's timeout, on a clock that only the test moves."""


class Ending(NamedTuple):
    hung: bool
    diagnosis: str


class Watched:
    def __init__(self, processes, folder):
        self.processes, self.folder = processes, folder
        self.statuses = [None] * len(processes)
        self.now = 0.0

    def poll(self, seconds):
        wait([process.sentinel for process in self.processes if process.exitcode is None], seconds)
        self.statuses = [process.exitcode for process in self.processes]

    def supervisor(self, allow_idle=False):
        return Supervisor(self.folder, SECONDS, allow_idle=allow_idle, clock=lambda: self.now)

    def comes_to(self, *phrases, as_launcher=True):
        """The first dump that has all the phrases. A phrase that is listed n times must occur n times."""
        supervisor, deadline = self.supervisor(), time.monotonic() + 60
        while True:
            self.poll(0.1)
            text = dump("now", supervisor.examine(dict(enumerate(self.statuses)) if as_launcher else None))
            missing = [phrase for phrase in phrases if text.count(phrase) < phrases.count(phrase)]
            if not missing:
                return text
            assert time.monotonic() < deadline, f"{missing} not in:\n{text}"

    def timeouts_until_hung(self, allow_idle=False):
        """How many times SECONDS pass, in whole numbers, before the ranks as they stand count as hung."""
        supervisor, start = self.supervisor(allow_idle), self.now
        while not supervisor.is_hung():
            self.now += SECONDS / 2
            if self.now - start > 15 * SECONDS:
                return None
        return (self.now - start) // SECONDS


@contextlib.contextmanager
def watched(function, nproc, *args, backend="gloo"):
    """Ranks that run `function(device, *args)`. The backend "hccl" is the emulator's."""
    with tempfile.TemporaryDirectory() as name:
        job = (function, args, backend, Path(name), nproc)
        processes = [_context.Process(target=_serve, args=(*job, rank)) for rank in range(nproc)]
        try:
            for process in processes:
                process.start()
            yield Watched(processes, Path(name))
        finally:
            for process in processes:
                process.kill()
                process.join(10)


def supervised(function, nproc, *args, backend="gloo", timeout=1.0):
    """How the ranks end under the launcher's supervision, whose clock starts once all have issued a collective."""
    deadline = time.monotonic() + 120

    def check_deadline():
        assert time.monotonic() < deadline, "the supervisor let the ranks run on"

    with watched(function, nproc, *args, backend=backend) as ranks:
        ranks.comes_to(*["last collectives:"] * nproc, as_launcher=False)
        return Ending(*supervise(ranks, ranks.folder, timeout, check_deadline))


def rest():
    time.sleep(600)


def meet():
    """A barrier that the journal does not see."""
    import torch.distributed as dist

    store = dist.distributed_c10d._get_default_store()
    store.set(f"met {dist.get_rank()}", "")
    store.wait([f"met {rank}" for rank in range(dist.get_world_size())])


def _serve(function, args, backend, folder, nproc, rank):
    import torch
    import torch.distributed as dist

    def program():
        if backend == "hccl":
            os.environ.update(emulator.environment({}))
            sys.path.insert(0, str(emulator.FACE))
            import habana_frameworks.torch  # noqa: F401
        dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=nproc)
        function("hpu" if backend == "hccl" else "cpu", *args)

    os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank), WORLD_SIZE=str(nproc))
    torch.set_num_threads(1)
    run_supervised(folder, rank, program)
