"""The user's own vLLM as a workload: the log-probabilities of requests that join and leave a batch."""

import functools
import random
import re
import sys
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from hpu_tp import bridge
from hpu_tp.checks.verify import resident
from hpu_tp.checks.verify.outputs import Output
from hpu_tp.checks.verify.resident import ResidentWorkload, Results
from hpu_tp.checks.verify.workload import describe_ending, stamp
from hpu_tp.checks.vllm_engine import Engine, EngineChoice, engine_job, require_vllm, started
from hpu_tp.errors import InputError
from hpu_tp.launch.job import Job
from hpu_tp.launch.ranks import Outcome
from hpu_tp.plans.trial import Trial
from hpu_tp.settings import Mode, QkNorm, Settings

DEFAULT_TOLERANCE = 0.1
"""Of the mean difference between log-probabilities."""
_TOP_K = 20
_LONGEST_PROMPT = 16384
_LEAST_LENGTH = 64
_TOKENS, _LOGPROBS, _RANKING = "the tokens of ", "the log-probabilities of ", "the likeliest tokens of "
_WORKERS_ERROR = re.compile(r"\bERROR\b.*?\] (\S*(?:Error|Exception): .*)")


class Arrival(NamedTuple):
    joins_at: int
    """The step of its scene."""
    prompt: int
    tokens: int


class _VllmTask(Struct, frozen=True):
    engine: EngineChoice
    first_prompt: int


class VllmWorkload(ResidentWorkload):
    """One engine in the `boldest` mode serves every trial but those of mode off."""

    starts_slowly = True

    def __init__(
        self, engine: EngineChoice, boldest: Mode, qk_norm: QkNorm, *, timeout: float | None, tolerance: float | None
    ) -> None:
        super().__init__()
        require_vllm()
        self._engine, self._boldest, self.run_timeout = engine, boldest, timeout
        # The adaptive norm has sites only in a longer step.
        self._first_prompt = Settings.from_env().qk_norm_tokens + 1 if qk_norm == "adaptive" else 16
        self.name = " ".join(["vLLM with", engine.model, *_without_secrets(engine.options)])
        self.tolerance = tolerance or DEFAULT_TOLERANCE
        self.fingerprint = repr([engine, [stamp(file) for file in sorted(Path(engine.model).glob("*"))], timeout])

    def job(self, env: Mapping[str, str]) -> Job[Any, Results | str]:
        print(f"Starting vLLM in mode {env['HPU_TP_MODE']}.", file=sys.stderr)
        return engine_job(work, _VllmTask(self._engine, self._first_prompt), env)

    def starting_trial(self, trial: Trial) -> Trial:
        return Trial("off" if trial.mode == "off" else self._boldest, trial.qk_norm, dry_run=True)

    def describe_ending(self, outcome: Outcome) -> str:
        """A worker's error is only in vLLM's log."""
        cause = _WORKERS_ERROR.search("".join(outcome.stdout + outcome.stderr))
        return f"vLLM failed: {cause[1]}" if cause and not outcome.hung else describe_ending(outcome)

    def closeness(self, expected: Output, actual: Output) -> tuple[bool, str]:
        """Rounding may decide a near tie, after which a request has another context. So it counts up to there."""
        errors, total = [], 0
        for request in [key.removeprefix(_LOGPROBS) for key in expected if key.startswith(_LOGPROBS)]:
            agrees = expected[_TOKENS + request].values == actual[_TOKENS + request].values
            shared = 1 + int(np.cumprod(agrees).sum())
            ours, theirs = (
                [output[part + request].values[:shared] for part in (_RANKING, _LOGPROBS)]
                for output in (expected, actual)
            )
            errors.append(_distances(*ours, *theirs))
            total += len(agrees)
        error = np.concatenate(errors)
        return bool(error.mean() <= self.tolerance), (
            f"log-probabilities differ by {error.mean():.1e} on average (limit {self.tolerance:g}), "
            f"in the {len(error)} of {total} steps that follow the same tokens"
        )


def _distances(tokens: np.ndarray, logprobs: np.ndarray, other_tokens: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Token by token, for arrays of [step, rank]. One that the other side lacks is no likelier than its last."""
    is_same = tokens[:, :, None] == other_tokens[:, None, :]
    found = np.take_along_axis(others, is_same.argmax(axis=2), axis=1)
    matched = np.where(is_same.any(axis=2), found, np.minimum(others[:, -1:], logprobs))
    return np.abs(np.subtract(logprobs, matched, where=logprobs != matched, out=np.zeros_like(logprobs)))


def _without_secrets(options: tuple[str, ...]) -> Iterator[str]:
    """The name goes into plans and reports."""
    hidden = False
    for word in options:
        if word.startswith("-"):
            hidden = word.replace("_", "-").startswith(("--api-key", "--hf-token"))
        if not hidden:
            yield word


def scenes(max_length: int, max_batch: int, max_batched_tokens: int, first_prompt: int) -> list[list[Arrival]]:
    """Each starts on an idle engine. The first is the brief run, and so reaches every site that it can."""
    longest = min(max_batched_tokens + 128, _LONGEST_PROMPT)  # It is cut in chunks, and too long for an HPU graph.
    crowd = [Arrival(13, 3 + 7 * number, 5 + number % 3) for number in range(min(max_batch, 9) - 2)]
    wanted = [
        [Arrival(0, first_prompt, 2)],
        [Arrival(0, 5, 28), Arrival(8, 122, 12), *crowd, Arrival(21, longest, 6)],
    ]
    return [[each._replace(prompt=min(each.prompt, max_length - each.tokens)) for each in scene] for scene in wanted]


def work(task: _VllmTask) -> Iterator[Results | str]:
    with started(task.engine, _check_config) as engine:
        engine.on_workers(_skew_steps)
        yield Results()
        for order in resident.orders():
            if order.switch_to:
                engine.on_workers(_switch, order.switch_to)
            arrays, steps = yield from _play(engine, task.first_prompt, order.brief)
            yield Results.of(arrays, steps, engine.on_workers(resident.memory_in_use))


def _check_config(config: Any) -> None:
    if config.parallel_config.tensor_parallel_size < 2:
        raise InputError("one rank has no collectives to check: after --, give a --tensor-parallel-size of 2 or more")
    if config.parallel_config.distributed_executor_backend != "mp" or getattr(config.parallel_config, "nnodes", 1) > 1:
        raise InputError("--vllm needs all ranks on this host, started with --distributed-executor-backend mp")
    if config.model_config.max_model_len < _LEAST_LENGTH or not config.model_config.max_logprobs:
        raise InputError(f"--vllm needs a --max-model-len of {_LEAST_LENGTH} or more, and --max-logprobs above 0")


def _play(engine: Engine, first_prompt: int, brief: bool) -> Generator[str, None, tuple[dict[str, np.ndarray], int]]:
    """Says how far it has come, and returns the arrays to compare and the number of steps."""
    allowed = engine.config.model_config.max_logprobs
    top_k = min(_TOP_K, allowed) if allowed > 0 else _TOP_K
    batched_tokens = engine.config.scheduler_config.max_num_batched_tokens
    chosen = scenes(engine.max_length, engine.max_batch, batched_tokens, first_prompt)
    chosen = chosen[:1] if brief else chosen
    draw, steps, tokens = random.Random(0), 0, sum(request.tokens for scene in chosen for request in scene)
    answers: dict[str, Any] = {}
    for scene in chosen:
        engine.rewind()
        step = 0
        while engine.busy or step <= scene[-1].joins_at:
            for request in (request for request in scene if request.joins_at == step):
                answers[name := f"request {len(answers) + 1} (a prompt of {request.prompt})"] = None
                engine.add(name, draw.choices(range(engine.vocab_size), k=request.prompt), request.tokens, top_k)
            if outputs := engine.step():
                answers.update({output.request_id: output.outputs[0] for output in outputs})
                yield f"{sum(len(answer.token_ids) for answer in answers.values() if answer)} of {tokens} tokens"
            step += 1
        steps += step
    arrays = {_TOKENS + name: np.array(answer.token_ids) for name, answer in answers.items()}
    ranked = {name: [_ranked(row, top_k) for row in answer.logprobs] for name, answer in answers.items()}
    arrays |= {_LOGPROBS + name: np.array(rows)[..., 0] for name, rows in ranked.items()}
    arrays |= {_RANKING + name: np.array(rows)[..., 1].astype(int) for name, rows in ranked.items()}
    return arrays, steps


def _ranked(logprobs: Mapping[int, Any], top_k: int) -> list[tuple[float, int]]:
    pairs = sorted(((entry.logprob, token) for token, entry in logprobs.items()), reverse=True)
    return (pairs + [(np.nan, -1)] * top_k)[:top_k]  # A step that has gone wrong may have fewer.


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
