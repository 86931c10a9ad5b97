"""What `hpu-tp bench --vllm` does inside one engine."""

import functools
import itertools
import math
import random
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import Struct

from hpu_tp import bridge
from hpu_tp.checks.bench.results import Source
from hpu_tp.checks.verify import answers, traffic
from hpu_tp.checks.verify.resident import Results
from hpu_tp.checks.vllm_engine import Engine, EngineChoice, started
from hpu_tp.errors import InputError
from hpu_tp.integrations.vllm.corrections.table import MODEL_FAULTS
from hpu_tp.settings import Mode, Settings
from hpu_tp.version import installed_version, is_emulated

USUAL_PROMPT_TOKENS = 100
_TIMED_TOKENS = 64
_PROBED_TOKENS = 16
_MODE_NAMES = {bridge.State.EAGER: "compile mode", bridge.State.LAZY_COLLECTIVES: "lazy mode"}
_PACKAGES = ("vllm", "vllm-gaudi", "habana-torch-plugin")


class TimingRequest(Struct, frozen=True):
    engine: EngineChoice
    batches: tuple[int, ...]
    rounds: int
    prompt_tokens: int | None = None


class EngineFacts(Struct, frozen=True, tag=True):
    """Nothing here names a host, a user or a path. `sample` holds greedy answers, to compare with another engine's."""

    workload: str
    software: str
    source: Source
    sample: Results
    tolerance: float
    corrected: list[str] = []
    """The symptoms of the faults that hpu_tp found in this very model, and corrected."""


class BatchTimes(Struct, frozen=True, tag=True):
    """In milliseconds. `mode` is the one in force at the end."""

    batch: int
    steps: list[list[float]]
    """For each round, those in which every request decodes."""
    first_tokens: list[float]
    """Each round's mean."""
    host: float
    """What the host takes to issue a step."""
    wait: float
    """How long it then waits for the device."""
    mode: Mode


class _Round(NamedTuple):
    steps: list[float]
    first_token: float


def time_engine(request: TimingRequest) -> Iterator[EngineFacts | BatchTimes]:
    with started(request.engine) as engine:
        prompt_tokens = request.prompt_tokens or min(USUAL_PROMPT_TOKENS, engine.max_length // 2)
        if prompt_tokens + _PROBED_TOKENS > engine.max_length:
            raise InputError(
                f"a prompt of {prompt_tokens} tokens leaves no room to decode: "
                f"use a smaller --prompt-tokens, or a --max-model-len above {engine.max_length}"
            )
        yield facts_of(engine, prompt_tokens)
        for batch in sorted({min(batch, engine.max_batch) for batch in request.batches}):
            yield time_batch(engine, batch, prompt_tokens, request.rounds)


def time_batch(engine: Engine, batch: int, prompt_tokens: int, rounds: int) -> BatchTimes:
    decode = functools.partial(_decode, engine, batch, prompt_tokens)
    decode(_TIMED_TOKENS)  # It compiles or captures the buckets, and lets `auto` observe them.
    taken = [decode(_TIMED_TOKENS) for _ in range(rounds)]
    # The probe keeps the host from running ahead, so it has a round of its own.
    engine.on_workers(_start_probe)
    decode(_PROBED_TOKENS)
    host, wait, mode = engine.on_workers(_end_probe)[0]
    return BatchTimes(batch, [each.steps for each in taken], [each.first_token for each in taken], host, wait, mode)


def _decode(engine: Engine, batch: int, prompt_tokens: int, tokens: int) -> _Round:
    """Each time is taken once the engine has read that step's tokens from the device."""
    prompt_steps = math.ceil(batch * prompt_tokens / engine.config.scheduler_config.max_num_batched_tokens)
    tokens = min(prompt_steps + tokens, engine.max_length - prompt_tokens)
    draw = random.Random(engine.replica)
    prompts = [draw.choices(range(engine.vocab_size), k=prompt_tokens) for _ in range(batch)]
    sampling = _usual_sampling(engine)
    engine.rewind()
    start = time.perf_counter()
    for number, prompt in enumerate(prompts):
        engine.add(str(number), prompt, tokens, **sampling)
    first_tokens: dict[str, float] = {}
    ends = []
    while engine.busy:
        outputs = engine.step()
        now = time.perf_counter()
        if len(outputs) == batch == len(first_tokens):
            ends.append((now, statistics.mean(len(output.outputs[0].token_ids) for output in outputs)))
        for output in outputs:
            first_tokens.setdefault(output.request_id, now - start)
    if len(ends) < 2:
        raise InputError(
            f"the engine never decoded {batch} requests together: use a smaller --batch or --prompt-tokens, "
            "or a larger --max-model-len"
        )
    # With speculation, a step can give a request several tokens.
    steps = [1e3 * (end - start) / (length - before) for (start, before), (end, length) in itertools.pairwise(ends)]
    return _Round(steps, 1e3 * statistics.mean(first_tokens.values()))


def _usual_sampling(engine: Engine) -> dict[str, Any]:
    """What the server gives a request that sets nothing."""
    sampling = {"temperature": 1.0} | engine.config.model_config.get_diff_sampling_param()
    sampling.pop("max_tokens", None)
    return sampling


class _Probe:
    """Splits each step at the moment when the bridge has handed all of the model's work to the device."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._execute_model = runner.execute_model
        self._compute_logits = runner.model.compute_logits
        self._start = 0.0
        self._host: list[float] = []
        self._wait: list[float] = []
        runner.execute_model = self._begin_step
        runner.model.compute_logits = self._end_step

    def _begin_step(self, *args: Any, **kwargs: Any) -> Any:
        self._start = time.perf_counter()
        return self._execute_model(*args, **kwargs)

    def _end_step(self, *args: Any, **kwargs: Any) -> Any:
        import torch

        logits = self._compute_logits(*args, **kwargs)
        value = logits[:1, :1].clone()
        # Recording an event waits for the bridge's own threads, and not for the device.
        torch.get_device_module("hpu").Event().record()
        issued = time.perf_counter()
        value.cpu()  # Behind a collective, synchronize() has been seen to return early.
        self._host.append(1e3 * (issued - self._start))
        self._wait.append(1e3 * (time.perf_counter() - issued))
        return logits

    def end(self) -> tuple[float, float]:
        """The medians of the last steps, since the first ones hold prompts."""
        self._runner.execute_model = self._execute_model
        self._runner.model.compute_logits = self._compute_logits
        last = slice(-_PROBED_TOKENS // 2, None)
        return statistics.median(self._host[last]), statistics.median(self._wait[last])


def _start_probe(worker: Any) -> None:
    worker.hpu_tp_probe = _Probe(worker.model_runner)


def _end_probe(worker: Any) -> tuple[float, float, Mode]:
    from hpu_tp.integrations.vllm.status import mode_in_force

    host, wait = vars(worker).pop("hpu_tp_probe").end()
    return host, wait, mode_in_force(Settings.from_env())


def facts_of(engine: Engine, prompt_tokens: int) -> EngineFacts:
    model, parallel = engine.config.model_config, engine.config.parallel_config
    state, device = engine.on_workers(_bridge_of)[0]
    parts = [
        model.architectures[0],
        f"{model.hf_text_config.num_hidden_layers} layers",
        model.quantization or str(model.dtype).removeprefix("torch."),
        f"TP {parallel.tensor_parallel_size}",
    ]
    if parallel.enable_expert_parallel:
        parts.append("expert parallelism")
    if parallel.pipeline_parallel_size > 1:
        parts.append(f"PP {parallel.pipeline_parallel_size}")
    if parallel.data_parallel_size > 1:
        parts.append(f"DP {parallel.data_parallel_size}")
    parts += [_MODE_NAMES.get(state, state.value), f"prompts of {prompt_tokens} tokens"]
    parts += [f"{name} {value:g}" for name, value in _usual_sampling(engine).items()]
    software = ", ".join(f"{name} {installed_version(name) or 'absent'}" for name in _PACKAGES)
    on_gaudi = bool(device) and not is_emulated(bridge.version())
    return EngineFacts(
        ", ".join(parts),
        f"{software}, on {device if on_gaudi else 'CPUs'}.",
        "timed-on-Gaudi" if on_gaudi else "timed-on-CPU",
        _sample_answers(engine, prompt_tokens),
        answers.usual_tolerance(engine.is_quantized),
        engine.on_workers(_corrected_faults)[0],
    )


def _sample_answers(engine: Engine, prompt_tokens: int) -> Results:
    """One request at a time, so that they need few buckets."""
    run = traffic.Run(engine)
    for number in range(4):
        request = traffic.Request(f"{answers.GREEDY} request {number + 1}", 0, max(1, prompt_tokens - number), 4)
        list(run.play([request]))
    return Results.of(answers.as_arrays(run.answers), run.steps, [])


def _corrected_faults(worker: Any) -> list[str]:
    status = getattr(worker.model_runner, "hpu_tp_status", None)
    return [fault.symptom for fault in MODEL_FAULTS if status and status.why_off(fault.part) is None]


def _bridge_of(_worker: object) -> tuple[bridge.State, str | None]:
    return bridge.state(), bridge.device_name()
