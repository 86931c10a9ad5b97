"""Runs a function on forked ranks, under the launcher's own bootstrap and supervision."""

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
from tests.ranks import _context


class Ending(NamedTuple):
    hung: bool
    diagnosis: str

    @property
    def verdict(self):
        return self.diagnosis.partition("\n")[0].partition(": ")[2]

    def section(self, rank):
        return next(part for part in self.diagnosis.split("\n\n")[1:] if part.startswith(f"rank {rank} "))


class _Forked:
    def __init__(self, processes):
        self.processes = processes
        self.statuses = [None] * len(processes)

    def poll(self, seconds):
        wait([process.sentinel for process in self.processes if process.exitcode is None], seconds)
        self.statuses = [process.exitcode for process in self.processes]


def supervised(function, nproc, *args, backend="gloo", timeout=1.0):
    """How `function(device, *args)` ends. The backend "hccl" is the emulator's."""
    deadline = time.monotonic() + 120

    def check_deadline():
        assert time.monotonic() < deadline, "the supervisor let the ranks run on"

    with tempfile.TemporaryDirectory() as name:
        job = (function, args, backend, Path(name), nproc)
        processes = [_context.Process(target=_serve, args=(*job, rank)) for rank in range(nproc)]
        try:
            for process in processes:
                process.start()
            return Ending(*supervise(_Forked(processes), Path(name), timeout, check_deadline))
        finally:
            for process in processes:
                process.kill()
                process.join(10)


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
