"""Runs a function on real rank processes. They fork from a server that has loaded torch, so they start quickly."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait

from hpu_tp import emulator

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch.distributed", "torch._dynamo", "pytest"])


class RankFailedError(AssertionError):
    pass


def before_emulating():
    """conftest.py replaces this where the emulator may be missing."""


def run_on_ranks(function, nproc=2, *args, emulate=True, env=None, timeout=120):
    """Each rank's result of the module-level `function(*args)`, called with the world group ready.

    The group is "hccl" on the emulator, or else "gloo" with no bridge. Raises TimeoutError on a hang.
    """
    variables = {"GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": str(nproc), **(env or {})}
    if emulate:
        before_emulating()
        variables = emulator.environment(variables)
    job = pickle.dumps((function, args))
    with tempfile.TemporaryDirectory() as folder:
        pipes = [_context.Pipe(duplex=False) for _ in range(nproc)]
        processes = [
            _context.Process(target=_serve, args=(job, rank, variables, emulate, folder, sender))
            for rank, (_, sender) in enumerate(pipes)
        ]
        for process, (_, sender) in zip(processes, pipes, strict=True):
            process.start()
            sender.close()
        try:
            return _collect([receiver for receiver, _ in pipes], time.monotonic() + timeout)
        finally:
            for process in processes:
                process.kill()
                process.join(10)


def _collect(receivers, deadline):
    results = {}
    while waiting := [receiver for receiver in receivers if receiver not in results]:
        ready = wait(waiting, max(0, deadline - time.monotonic()))
        if not ready:
            raise TimeoutError(f"ranks {[receivers.index(receiver) for receiver in waiting]} did not finish")
        for receiver in ready:
            succeeded, results[receiver] = pickle.loads(receiver.recv_bytes())
            if not succeeded:
                raise RankFailedError(f"rank {receivers.index(receiver)}: {results[receiver]}")
    return [results[receiver] for receiver in receivers]


def _serve(job, rank, variables, emulate, folder, sender):
    import torch
    import torch.distributed as dist

    for name in [name for name in os.environ if name.startswith(("HPU_TP_", "PT_HPU_"))]:
        del os.environ[name]
    os.environ.update(variables, RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    try:
        if emulate:
            sys.path.insert(0, str(emulator.FACE))
            import habana_frameworks.torch  # noqa: F401
        size = int(variables["WORLD_SIZE"])
        dist.init_process_group("hccl" if emulate else "gloo", f"file://{folder}/store", rank=rank, world_size=size)
        function, args = pickle.loads(job)
        outcome = pickle.dumps((True, function(*args)))
    except BaseException:
        outcome = pickle.dumps((False, traceback.format_exc()))
    sender.send_bytes(outcome)
    time.sleep(600)  # Peers may still be reading from this rank; the parent ends it.
