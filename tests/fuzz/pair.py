"""Runs a program's source on two emulated ranks. Rank 0 leads, and rank 1 runs whatever it is sent.

The ranks' bytes go over a pipe in place of gloo, so that a deadlock is known at once and not by a timeout.
"""

import contextlib
import gc
import warnings
from multiprocessing.connection import Client, Listener
from typing import NamedTuple

import torch
import torch.distributed as dist

import hpu_tp
from hpu_tp import bridge
from hpu_tp.analysis.events import Trace
from hpu_tp.emulator.transport import GlooWire
from tests.fuzz.eager import comparable, inputs
from tests.fuzz.programs import NAMES, SHAPE

FILE = "<program>"
_DEADLINE = 600


class DeadlockError(Exception):
    pass


class Job(NamedTuple):
    source: str
    steps: int
    mode: str
    aliased: set
    traced: bool = False
    captured: bool = False


class Result(NamedTuple):
    """`values` is None after a deadlock."""

    values: list | None
    launches: int
    trace: Trace | None


class Pair:
    def __init__(self, socket_path):
        warnings.simplefilter("ignore")
        self.rank = dist.get_rank()
        self._comm = hpu_tp.Communicator(settings=hpu_tp.Settings(mode="auto"))
        listener = Listener(socket_path) if self.rank == 0 else None
        dist.barrier()
        self._pipe = listener.accept() if listener else Client(socket_path)
        self._peer_ended = False
        GlooWire.swap = lambda _, *arguments: self._swap(*arguments)
        # The search of all modules for mark_step would be a fifth of each traced run, so it is made only once.
        self._marks = bridge.intercept_marks(lambda cause: None)
        self._marks.__enter__()
        bridge._marks._install = lambda: None
        gc.freeze()  # Or each collection walks all of torch.

    def run(self, job):
        self._pipe.send(job)
        return [self._run_here(job), self._receive()]

    def follow(self):
        while (job := self._receive()) is not None:
            self._pipe.send(self._run_here(job))

    def dismiss(self):
        self._pipe.send(None)

    def _receive(self):
        if not self._pipe.poll(_DEADLINE):
            raise TimeoutError("the other rank is silent")
        return self._pipe.recv()

    def _swap(self, label, parts, channel=0):
        if self.rank == 0:  # In turn, since a send blocks once the pipe is full.
            self._pipe.send((label, channel, parts[1]))
        message = None if self._peer_ended else self._receive()
        self._peer_ended = message is None
        if message is None or message[:2] != (label, channel):
            raise DeadlockError
        if self.rank == 0:
            return [parts[0], message[2]]
        self._pipe.send((label, channel, parts[0]))
        return [message[2], parts[1]]

    def _run_here(self, job):
        import habana_frameworks.torch.core as htcore

        htcore.mark_step()
        self._peer_ended = False
        before = bridge.launches()
        analysis = hpu_tp.analyze(nothing_pending=True) if job.traced else contextlib.nullcontext()
        variables = {"analysis": analysis}  # A program may make a recording of its own.
        try:
            with getattr(torch, job.mode)(), analysis:
                values = self._execute(job, htcore, variables)
        except DeadlockError:
            values = None
        trace = variables["analysis"].trace if job.traced else None
        variables.clear()
        try:
            launches = bridge.launches() - before
        except DeadlockError:  # That launches whatever is still pending.
            values, launches = None, 0
        self._pipe.send(None)
        while not self._peer_ended:
            self._peer_ended = self._receive() is None
        return Result(values, launches, trace)

    def _execute(self, job, htcore, variables):
        def deliver(target, result, index):
            result = result if result.shape == target.shape else result.view(target.shape)
            result = result.to(target.dtype)
            return target.copy_(result) if (step, index) in job.aliased and result is not target else result

        def isolate(x):
            flat = x.reshape(-1) * torch.ones(1, dtype=x.dtype).to("hpu")
            return flat if x.dtype in (torch.float32, torch.bfloat16) else flat.float()

        variables.update({name: value.to("hpu") for name, value in inputs(self.rank).items()})
        variables.update(torch=torch, F=torch.nn.functional, dist=dist, htcore=htcore, comm=self._comm, SHAPE=SHAPE)
        variables.update(device="hpu", rank=self.rank, deliver=deliver, isolate=isolate, hpu_tp=hpu_tp)
        variables.update(ops=torch.ops._c10d_functional, group=dist.group.WORLD.group_name, halves=_halves)
        variables.update(wrap=torch.hpu.wrap_in_hpu_graph_func, by_hand=_by_hand)
        code = compile(job.source, FILE, "exec")
        for step in range(job.steps):
            variables["step"] = step
            with _capture() if job.captured else contextlib.nullcontext():
                exec(code, variables)
        return [comparable(variables[name].cpu()) for name in NAMES]


def _halves(x):
    return [len(x) // 2] * 2


def _by_hand(function):
    """As programs drive HPUGraph themselves: static inputs, a capture, and then copies and replays."""
    graph, static, outputs = torch.hpu.HPUGraph(), [], []

    def call(*arguments):
        if static:
            for old, new in zip(static, arguments, strict=True):
                old.copy_(new)
            graph.replay()
        else:
            static.extend(arguments)
            graph.capture_begin()
            try:
                outputs.extend(function(*arguments))
            finally:
                graph.capture_end()
        return outputs

    return call


@contextlib.contextmanager
def _capture():
    graph = torch.hpu.HPUGraph()
    graph.capture_begin()
    with hpu_tp.step():
        yield
    graph.capture_end()
