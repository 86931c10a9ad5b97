"""The built-in workload: MiniMax-M2 on batches of several shapes, in shuffled order."""

import dataclasses
import random
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from msgspec import Struct

from hpu_tp import bridge
from hpu_tp.checks import reference
from hpu_tp.checks.built_in import BuiltIn
from hpu_tp.checks.verify import resident
from hpu_tp.checks.verify.outputs import Output
from hpu_tp.checks.verify.resident import ResidentWorkload, Results
from hpu_tp.checks.verify.workload import allowing_for_wire
from hpu_tp.collectives.communicator import Communicator
from hpu_tp.launch.job import Job, joined_world
from hpu_tp.models.qk_norm import REPLICATING
from hpu_tp.models.runner import Runner, options_of

# The lengths of the prompts, the decode steps, and whether HPU graphs are used. The last is the brief run.
_SHAPES = (((5,), 2, True), ((8, 3), 2, True), ((6, 2, 4, 5), 2, True), ((7, 9, 4), 0, False))
_SECONDS_ON_DEVICE, _SECONDS_ON_EMULATOR = 120.0, 30.0


class _Batch(Struct, frozen=True):
    """A prefill, then a decode step for each row of `feed`. Fixed tokens keep a near tie from spreading."""

    prompts: list[list[int]]
    feed: list[list[int]]
    graphs: bool
    steps_before: int

    def name_of(self, step: int) -> str:
        kind = f"{'decode' if step else 'prefill'}, batch {len(self.prompts)}{'' if self.graphs else ', no graph'}"
        return f"the logits of step {self.steps_before + step + 1} ({kind})"


class _MiniMaxTask(Struct, frozen=True):
    model: BuiltIn
    batches: list[_Batch]


class MiniMaxWorkload(ResidentWorkload):
    def __init__(
        self,
        model: BuiltIn,
        nproc: int,
        emulate: bool,
        use_reference: bool,
        timeout: float | None,
        tolerance: float | None,
    ) -> None:
        super().__init__()
        if not emulate:
            bridge.require()
        model.check_host(ranks_on_host=emulate, use_reference=use_reference)
        self._nproc, self._emulate, self._use_reference = nproc, emulate, use_reference
        self._timeout = timeout or (_SECONDS_ON_EMULATOR if emulate else _SECONDS_ON_DEVICE)
        self._task = _MiniMaxTask(model, list(_draw_batches(model.checkpoint().config.vocab_size)))
        self.name = f"{model.name}, TP {nproc}, {model.dtype}"
        self.fingerprint = f"{self.name} {model.expert_parallel} {self._timeout}"
        usual_tolerance = reference.FP32_TOLERANCE if model.dtype == "float32" else reference.BF16_TOLERANCE
        self.tolerance = tolerance or allowing_for_wire(usual_tolerance)

    def job(self, env: Mapping[str, str]) -> Job[Any, Results | str]:
        variables = {**bridge.lazy_collective_flags(), **env}
        return Job(work, self._task, self._nproc, self._emulate, variables, self._timeout, allow_idle=True)

    def reference(self) -> Output | None:
        if not self._use_reference:
            return None
        self.close()  # The host may not have the memory for both.
        model, arrays = reference.Reference(self._task.model.checkpoint()), {}
        for batch in self._task.batches:
            last = [0] * len(batch.prompts)  # The token chosen from the last logits is never fed.
            logits = model.logits(batch.prompts, torch.tensor([*batch.feed, last]).T)
            arrays.update({batch.name_of(step): rows.numpy() for step, rows in enumerate(logits.unbind(1))})
        return resident.named([arrays] * self._nproc)


def _draw_batches(vocab_size: int) -> Iterator[_Batch]:
    draw, vocabulary, steps = random.Random(0), range(vocab_size), 0
    for lengths, decodes, graphs in _SHAPES:
        prompts = [draw.choices(vocabulary, k=length) for length in lengths]
        yield _Batch(prompts, [draw.choices(vocabulary, k=len(lengths)) for _ in range(decodes)], graphs, steps)
        steps += 1 + decodes


def work(task: _MiniMaxTask) -> Iterator[Results | str]:
    with joined_world("gaudi"):
        comm = Communicator()
        runners, delays = _load(task, comm), random.Random(comm.rank)
        yield Results()
        for order in resident.orders():
            if order.switch_to:
                resident.switch_trial(order.switch_to, runners[True].model)
            batches, logits = task.batches[-1:] if order.brief else task.batches, {}
            for batch in random.Random(order.number).sample(batches, len(batches)):
                runner = runners[batch.graphs]
                for step in range(len(batch.feed) + 1):
                    time.sleep(delays.expovariate(1 / resident.MEAN_DELAY_SECONDS))
                    rows = runner.decode(batch.feed[step - 1]) if step else runner.prefill(batch.prompts)
                    logits[batch.steps_before + step, batch.name_of(step)] = rows.numpy()
            arrays = {name: logits[position, name] for position, name in sorted(logits)}
            yield Results.of(arrays, len(arrays), [resident.memory_in_use()])


def _load(task: _MiniMaxTask, comm: Communicator) -> dict[bool, Runner]:
    """A runner that captures graphs where the bridge can, and one that never does, as a server uses both."""
    shard = task.model.shard(full_qk=comm.settings.qk_norm in REPLICATING)
    options = dataclasses.replace(
        options_of(comm),
        max_batch=max(len(batch.prompts) for batch in task.batches),
        max_length=max(len(prompt) + len(batch.feed) for batch in task.batches for prompt in batch.prompts),
    )
    return {True: Runner(shard, comm, options), False: Runner(shard, comm, options, graphs=False)}
