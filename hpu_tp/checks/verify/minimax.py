"""The built-in workload: MiniMax-M2 on batches of several shapes, with a random delay on each rank before each step."""

import random
from collections.abc import Mapping
from pathlib import Path

import msgspec
import numpy as np
import torch
from safetensors.numpy import load_file

from hpu_tp import bridge
from hpu_tp.checks import reference
from hpu_tp.checks.verify.job import MEMORY, Batch, Job, result_file
from hpu_tp.checks.verify.outputs import Output, Part
from hpu_tp.checks.verify.workload import Accept, allowing_for_wire, describe_ending
from hpu_tp.errors import InputError
from hpu_tp.launch.ranks import launch
from hpu_tp.launch.scratch import scratch_folder
from hpu_tp.models.checkpoint import Checkpoint
from hpu_tp.models.config import ModelConfig

# The lengths of the prompts, the decode steps, and whether HPU graphs are used.
_SHAPES = (((5,), 2, True), ((8, 3), 2, True), ((6, 2, 4, 5), 2, True), ((7, 9, 4), 0, False))
STEPS_PER_RUN = sum(1 + decodes for _, decodes, _ in _SHAPES)
_MEMORY_SAMPLES = 10
_SECONDS_ON_DEVICE, _SECONDS_ON_EMULATOR = 120.0, 30.0


class _DeclinedError(Exception):
    pass


class MiniMaxWorkload:
    """Without `model`, it writes a narrow random checkpoint into `scratch`. Consecutive runs share one start.

    With `watch_memory`, `memory` holds samples from the latest start: [sample, rank, host or device], in bytes.
    """

    def __init__(
        self,
        scratch: Path,
        *,
        model: Path | None,
        layers: int | None,
        nproc: int,
        emulate: bool,
        dtype: str = "float32",
        expert_parallel: bool = False,
        use_reference: bool = True,
        watch_memory: bool = False,
        timeout: float | None = None,
        tolerance: float | None = None,
    ) -> None:
        if not emulate and not bridge.installed():
            raise InputError(
                "Intel's habana_frameworks is not installed: use Intel's Gaudi container, or pass --emulate"
            )
        config = Checkpoint(model, layers=layers).config if model else msgspec.convert(reference.NARROW, ModelConfig)
        config.check_layout(nproc, expert_parallel=expert_parallel)
        if use_reference:
            reference.load_transformers()
        if model is None:
            reference.write_random_checkpoint(scratch / "model", num_hidden_layers=layers or config.num_hidden_layers)
        self._checkpoint = Checkpoint(model or scratch / "model", layers=layers)
        reference.check_memory(self._checkpoint, dtype, ranks_on_host=emulate, use_reference=use_reference)
        self._nproc, self._emulate = nproc, emulate
        self._use_reference, self._watch_memory = use_reference, watch_memory
        self._timeout = timeout or (_SECONDS_ON_EMULATOR if emulate else _SECONDS_ON_DEVICE)
        self._job = Job(
            model=str(self._checkpoint.folder),
            layers=self._checkpoint.config.num_hidden_layers,
            dtype=dtype,
            expert_parallel=expert_parallel,
            batches=_draw_batches(config.vocab_size),
            runs=0,
            seed=0,
            memory_every=None,
        )
        self.memory: list[np.ndarray] = []
        self.name = f"MiniMax-M2 ({model or 'narrow, random weights'}), {self._job.layers} layers, TP {nproc}, {dtype}"
        self.fingerprint = f"{self.name} {expert_parallel} {self._timeout}"
        usual_tolerance = reference.FP32_TOLERANCE if dtype == "float32" else reference.BF16_TOLERANCE
        self.tolerance = tolerance or allowing_for_wire(usual_tolerance)

    def run(self, env: Mapping[str, str], times: int, accept: Accept) -> str | None:
        memory_every = max(1, times // _MEMORY_SAMPLES) if self._watch_memory else None
        self._job = msgspec.structs.replace(self._job, runs=times, seed=self._job.seed + 1, memory_every=memory_every)
        self.memory = []
        with scratch_folder("verify") as folder:
            runs_read = 0
            (folder / "job.json").write_bytes(msgspec.json.encode(self._job))

            def read_finished_runs() -> None:
                nonlocal runs_read
                while all(result_file(folder, runs_read, rank).exists() for rank in range(self._nproc)):
                    runs_read += 1
                    if not accept(self._take(folder, runs_read - 1)):
                        raise _DeclinedError

            try:
                outcome = launch(
                    ["-m", "hpu_tp.checks.verify.rank", str(folder)],
                    nproc=self._nproc,
                    emulate=self._emulate,
                    env={**bridge.lazy_collective_flags(), **env},
                    timeout=self._timeout,
                    capture=True,
                    on_poll=read_finished_runs,
                )
                read_finished_runs()
            except _DeclinedError:
                return None
        return None if outcome.ok else describe_ending(outcome)

    def reference(self) -> Output | None:
        if not self._use_reference:
            return None
        model, results = reference.Reference(self._checkpoint), {}
        for number, batch in enumerate(self._job.batches):
            last = [0] * len(batch.prompts)  # The token chosen from the last logits is never fed.
            logits = model.logits(batch.prompts, torch.tensor([*batch.feed, last]).T)
            results.update({f"{number} {step}": rows.numpy() for step, rows in enumerate(logits.unbind(1))})
        return self._named([results] * self._nproc)

    def _take(self, folder: Path, run: int) -> Output:
        paths = [result_file(folder, run, rank) for rank in range(self._nproc)]
        by_rank = [load_file(path) for path in paths]
        for path in paths:
            path.unlink()
        if MEMORY in by_rank[0]:
            self.memory.append(np.stack([results[MEMORY] for results in by_rank]))
        return self._named(by_rank)

    def _named(self, by_rank: list[dict[str, np.ndarray]]) -> Output:
        steps = [(n, batch, step) for n, batch in enumerate(self._job.batches) for step in range(len(batch.feed) + 1)]
        output = {}
        for position, (number, batch, step) in enumerate(steps, start=1):
            kind = (
                f"{'decode' if step else 'prefill'}, batch {len(batch.prompts)}{'' if batch.graphs else ', no graph'}"
            )
            for rank, results in enumerate(by_rank):
                name = f"the logits of step {position} ({kind}) on rank {rank}"
                output[name] = Part(name, results[f"{number} {step}"])
        return output


def _draw_batches(vocab_size: int) -> list[Batch]:
    draw, vocabulary = random.Random(0), range(vocab_size)
    return [
        Batch(
            [draw.choices(vocabulary, k=length) for length in lengths],
            [draw.choices(vocabulary, k=len(lengths)) for _ in range(decodes)],
            graphs,
        )
        for lengths, decodes, graphs in _SHAPES
    ]
