"""A light workload for `verify` and `tune`: a chain of all-reduces on emulated ranks that outlive each run.

The emulator's bytes travel over a socket pair here, since gloo would take most of the time of thousands of runs.
Cheaper still is `mirrored`: only the last of the two ranks runs, and its peer's bytes are a copy of its own.
"""

import gc
import os
import socket
import sys
import tempfile
import time
from multiprocessing.connection import wait

import psutil

from hpu_tp import emulator
from hpu_tp.checks.verify.outputs import Piece
from hpu_tp.checks.verify.workload import Workload
from tests.ranks import _context

_LONGEST_RUN_SECONDS = 120
_IDLE_LOOKS, _LOOK_SECONDS = 4, 0.03


class Chain(Workload):
    """Ranks start again only after a hang. `variables` go to the ranks with each request.

    The result of each all-reduce whose number is in `unused` is thrown away.
    """

    name = fingerprint = "chain"
    tolerance = 1e-6

    def __init__(self, sites, mirrored=False, unused=()):
        self.sites, self._mirrored, self._unused = sites, mirrored, unused
        self.variables = {}
        self.runs = 0
        self.cpu_seconds = 0.0
        self._ranks, self._trial_folder = [], None

    def run(self, trial, folder, tell):
        if not self._ranks:
            self._start()
        self.runs += 1
        variables = None if folder == self._trial_folder else {**self.variables, **trial.begin(folder)}
        self._trial_folder = folder
        for _, pipe in self._ranks:
            pipe.send(variables)
        results = self._receive()
        if results is None:
            self.close()
            return "it hung"
        return {f"rank {rank}": Piece(f"rank {rank}", values) for rank, values in enumerate(results)}

    def close(self):
        for process, _ in self._ranks:
            self.cpu_seconds += sum(psutil.Process(process.pid).cpu_times()[:2])
        for process, pipe in self._ranks:
            process.kill()
            pipe.close()
        for process, _ in self._ranks:
            process.join(10)
        if self._ranks:
            self._folder.cleanup()
        self._ranks = []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        wires = {1: None} if self._mirrored else dict(enumerate(socket.socketpair(type=socket.SOCK_DGRAM)))
        for rank, wire in wires.items():
            ours, theirs = _context.Pipe()
            job = (rank, self._folder.name, self.sites, self._unused, wire, theirs)
            process = _context.Process(target=_serve, args=job, daemon=True)
            process.start()
            theirs.close()
            if wire:
                wire.close()
            self._ranks.append((process, ours))
        for _, pipe in self._ranks:
            assert pipe.poll(_LONGEST_RUN_SECONDS), "a rank did not start"
            pipe.recv()

    def _receive(self):
        """None for a hang: no answer while every thread sleeps. A deadline would mistake a busy machine for one."""
        results, idle_looks, deadline = {}, 0, time.monotonic() + _LONGEST_RUN_SECONDS
        while waiting := [pipe for _, pipe in self._ranks if pipe not in results]:
            ready = wait(waiting, _LOOK_SECONDS)
            results.update({pipe: pipe.recv() for pipe in ready})
            idle_looks = idle_looks + 1 if not ready and all(_sleeps(process) for process, _ in self._ranks) else 0
            if idle_looks == _IDLE_LOOKS or time.monotonic() > deadline:
                return None
        return [results[pipe] for _, pipe in self._ranks]


def _sleeps(process):
    threads = [psutil.Process(thread.id) for thread in psutil.Process(process.pid).threads()]
    return all(thread.status() == psutil.STATUS_SLEEPING for thread in threads)


def _serve(rank, folder, sites, unused, wire, pipe):
    gc.freeze()  # Collecting would copy all the pages shared with the fork server.
    import torch
    import torch.distributed as dist

    for name in [name for name in os.environ if name.startswith(("HPU_TP_", "PT_HPU_"))]:
        del os.environ[name]
    os.environ.update(emulator.environment({"GLOO_SOCKET_IFNAME": "lo"}))
    sys.path.insert(0, str(emulator.FACE))
    torch.set_num_threads(1)

    import hpu_tp
    import tools.emulated_runner.emulated_faults  # noqa: F401
    from hpu_tp import bridge
    from hpu_tp.collectives import startup
    from hpu_tp.emulator.transport import GlooWire
    from hpu_tp.plans import gate

    def swap(transport, label, parts):
        if wire is None:
            return parts
        wire.send(parts[1 - rank])
        theirs = wire.recv(4096)
        return [theirs, parts[1]] if rank else [parts[0], theirs]

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.comm = hpu_tp.Communicator()

        def forward(self, x, shares):
            for number in range(1, sites + 1):
                total = self.comm.all_reduce_donated(x * shares)
                x = x if number in unused else total
            return x

    GlooWire.swap = swap
    if wire is None:
        dist.ProcessGroupGloo = lambda *args: None
        startup.agree = lambda group, statement, seconds: statement
    bridge.load()
    dist.init_process_group("hccl", store=dist.FileStore(f"{folder}/store"), rank=rank, world_size=2)
    first_shares = torch.tensor([0.497, 0.502, 0.495, 0.504])
    inputs = torch.tensor([1.0, -2.0, 3.5, 0.25]).to("hpu"), (1 - first_shares if rank else first_shares).to("hpu")
    pipe.send("ready")
    while True:
        if variables := pipe.recv():
            os.environ.update(variables)
            gate.gates.clear()  # As in a new process.
            model = bridge.wrap_in_hpu_graph(hpu_tp.optimize(Model()))
        with torch.inference_mode():
            pipe.send(model(*inputs).cpu().numpy())
