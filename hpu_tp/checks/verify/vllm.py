"""The user's own vLLM as a workload: the log-probabilities of requests that join and leave a batch."""

import functools
import random
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from hpu_tp import bridge
from hpu_tp.checks.verify import answers, resident, traffic
from hpu_tp.checks.verify.outputs import Output
from hpu_tp.checks.verify.resident import ResidentWorkload, Results
from hpu_tp.checks.verify.workload import describe_ending, stamp, without_secrets
from hpu_tp.checks.vllm_engine import EngineChoice, Launcher, started
from hpu_tp.errors import InputError
from hpu_tp.launch.job import Job
from hpu_tp.launch.ranks import Outcome
from hpu_tp.plans.trial import Trial
from hpu_tp.settings import Mode, QkNorm, Settings

_LEAST_LENGTH = 64


class _VllmTask(Struct, frozen=True):
    engine: EngineChoice
    first_prompt: int
    tolerance: float | None
    checks_first_layer: bool


class VllmWorkload(ResidentWorkload):
    """One engine in the `boldest` mode serves every trial but those of mode off."""

    starts_slowly = True

    def __init__(
        self, launcher: Launcher, boldest: Mode, qk_norm: QkNorm, *, timeout: float | None, tolerance: float | None
    ) -> None:
        super().__init__()
        engine = launcher.choice
        self._launcher = launcher
        self._boldest = boldest
        self._modes_started: set[str] = set()
        self._given_tolerance = tolerance
        self.run_timeout = timeout
        # The adaptive norm has sites only in a longer step.
        self._first_prompt = Settings.from_env().qk_norm_tokens + 1 if qk_norm == "adaptive" else 16
        self.name = " ".join(["vLLM with", engine.model, *without_secrets(engine.options)])
        self.fingerprint = repr([engine, [stamp(file) for file in sorted(Path(engine.model).glob("*"))], timeout])

    def job(self, env: Mapping[str, str]) -> Job[Any, Results | str]:
        mode = env["HPU_TP_MODE"]
        print(f"Starting vLLM in mode {mode}.", file=sys.stderr)
        is_first_start = mode not in self._modes_started
        self._modes_started.add(mode)
        task = _VllmTask(self._launcher.choice, self._first_prompt, self._given_tolerance, is_first_start)
        return self._launcher.job(work, task, env)

    def starting_trial(self, trial: Trial) -> Trial:
        return Trial("off" if trial.mode == "off" else self._boldest, trial.qk_norm, dry_run=True)

    def describe_ending(self, outcome: Outcome) -> str:
        cause = None if outcome.hung else self._launcher.cause_of_failure()
        return cause or describe_ending(outcome)

    def closeness(self, expected: Output, actual: Output) -> tuple[bool, str]:
        return answers.agreement(answers.answers_in(actual), answers.answers_in(expected), self.tolerance)


def work(task: _VllmTask) -> Iterator[Results | str]:
    with started(task.engine, _check_config) as engine:
        from hpu_tp.checks.verify.first_layer import check_first_layer  # It loads torch, which vLLM must do first.

        tolerance = task.tolerance or answers.usual_tolerance(engine.is_quantized)
        lasting_checks = [check_first_layer(engine)] if task.checks_first_layer else []
        engine.on_workers(_skew_steps)
        yield Results(tolerance=tolerance, has_collectives=engine.config.parallel_config.tensor_parallel_size > 1)
        scenes = traffic.scenes(engine, task.first_prompt)
        for order in resident.orders():
            if order.switch_to:
                engine.on_workers(_switch, order.switch_to)
            run = traffic.Run(engine)
            for scene in scenes[:1] if order.brief else scenes:
                yield from run.play(scene)
            memory = engine.on_workers(resident.memory_in_use)
            yield Results.of(answers.as_arrays(run.answers), run.steps, memory, lasting_checks + run.checks(tolerance))


def _check_config(config: Any) -> None:
    parallel = config.parallel_config
    if parallel.distributed_executor_backend not in ("mp", "uni") or getattr(parallel, "nnodes", 1) > 1:
        raise InputError("--vllm needs all ranks on this host, started with --distributed-executor-backend mp")
    if config.model_config.max_model_len < _LEAST_LENGTH:
        raise InputError(f"--vllm needs a --max-model-len of {_LEAST_LENGTH} or more")


def _switch(worker: Any, folder: str) -> None:
    from hpu_tp.replay import replayer_of

    bridge.synchronize()
    resident.switch_trial(folder, worker.model_runner.model)
    if replayer := replayer_of(worker.model_runner.get_model()):
        replayer.forget()


def _skew_steps(worker: Any) -> None:
    execute_model: Callable[..., Any] = worker.model_runner.execute_model
    delays = random.Random(worker.rank)

    @functools.wraps(execute_model)
    def execute_later(*args: Any, **kwargs: Any) -> Any:
        time.sleep(delays.expovariate(1 / resident.MEAN_DELAY_SECONDS))
        return execute_model(*args, **kwargs)

    worker.model_runner.execute_model = execute_later
