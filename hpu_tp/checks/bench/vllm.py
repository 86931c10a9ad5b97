"""`hpu-tp bench --vllm`: the time per token of each mode, on the user's own vLLM."""

import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, get_args

from msgspec import Struct

from hpu_tp import bridge
from hpu_tp.checks.bench.results import BenchReport, Figure, Samples, Source, Table, describe_machine
from hpu_tp.checks.vllm_engine import Engine, EngineChoice, engine_job, started
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.launch.ranks import Deadline
from hpu_tp.settings import PREFIX, Mode, Settings, given_values
from hpu_tp.version import installed_version, is_emulated

MODES: tuple[Mode, ...] = get_args(Mode)
_PROMPT_TOKENS, _NEW_TOKENS = 100, 64
_MODE_NAMES = {bridge.State.EAGER: "compile mode", bridge.State.LAZY_COLLECTIVES: "lazy mode"}
_PACKAGES = ("vllm", "vllm-gaudi", "habana-torch-plugin")
_SILENT_SECONDS = 7200.0
"""Long enough to load a large model, or to compile the buckets of one batch size."""


class TimingRequest(Struct, frozen=True):
    engine: EngineChoice
    batches: tuple[int, ...]
    rounds: int


class EngineFacts(Struct, frozen=True, tag=True):
    """Nothing here names a host, a user or a path."""

    workload: str
    software: str
    source: Source


class BatchTimes(Struct, frozen=True, tag=True):
    """`milliseconds` has each round's mean time per token. `mode` is the one in force at the end."""

    batch: int
    milliseconds: list[float]
    tokens: list[list[int]]
    mode: Mode


def bench_vllm(request: TimingRequest, on_progress: Callable[[str, int, int], None]) -> BenchReport:
    """One engine for each mode. Once `off` has run, a mode whose engine fails costs none of the others."""
    found: dict[str, list[BatchTimes]] = {}
    failures: dict[str, str] = {}
    for mode in MODES:
        try:
            facts, found[mode] = _time_mode(mode, request, on_progress)
        except HpuTpError as error:
            if not found:
                raise
            print(error, file=sys.stderr)
            failures[mode] = "its engine failed"  # The error may name paths, and the report is for sending.
    return BenchReport(describe_machine(), {"vllm": _figure(facts, found)}, failures)


def _time_mode(
    mode: Mode, request: TimingRequest, on_progress: Callable[[str, int, int], None]
) -> tuple[EngineFacts, list[BatchTimes]]:
    reports: list[Any] = []
    deadline = Deadline(_SILENT_SECONDS)

    def keep(_rank: int, report: EngineFacts | BatchTimes) -> None:
        deadline.restart(_SILENT_SECONDS)
        on_progress(f"Timing mode {mode}", len(reports), len(request.batches))
        reports.append(report)

    unset = {"off": list(given_values()), "safe": ["plan"], "auto": []}[mode]
    env = {PREFIX + name.upper(): "" for name in (*unset, "trace", "watchdog")} | {"HPU_TP_MODE": mode}
    on_progress(f"Starting vLLM in mode {mode}", 0, len(request.batches))
    engine_job(time_engine, request, env).finish(keep, deadline)
    return reports[0], reports[1:]


def _figure(facts: EngineFacts, found: dict[str, list[BatchTimes]]) -> Figure:
    times: Samples = {}
    for mode, batches in found.items():
        for each in batches:
            times.setdefault(f"batch {each.batch}", {})[mode] = each.milliseconds
    tables = [Table.of(f"Time per token, ms: {facts.workload}", facts.source, times)]
    if "off" in found and len(found) > 1:
        gains = {
            row: {m: [statistics.median(cells["off"]) / ms for ms in cells[m]] for m in cells if m != "off"}
            for row, cells in times.items()
        }
        tables.append(Table.of("Times as fast as off", facts.source, gains))
    settings = Settings.from_env()
    notes = [facts.software, f"The q/k norm is {given_values().get('qk_norm', Settings().qk_norm)} in safe and auto."]
    if any(each.mode != "auto" for each in found.get("auto", ())):
        notes.append("The plan does not fit this engine, so auto ran as safe. Run hpu-tp tune again.")
    elif not settings.plan:
        notes.append("auto ran without a plan. Run hpu-tp tune before you serve with it.")
    safe, auto = ([each.tokens for each in found.get(mode, ())] for mode in ("safe", "auto"))
    if safe and auto and safe != auto:
        notes.append("auto and safe generated different tokens. Run hpu-tp verify before you trust these times.")
    if facts.source != "timed-on-Gaudi":
        notes.append("This did not run on a Gaudi, and says nothing about one.")
    return Figure(tables, notes)


def time_engine(request: TimingRequest) -> Iterator[EngineFacts | BatchTimes]:
    with started(request.engine) as engine:
        yield facts_of(engine)
        for batch in sorted({min(batch, engine.max_batch) for batch in request.batches}):
            yield time_batch(engine, batch, request.rounds)


def time_batch(engine: Engine, batch: int, rounds: int) -> BatchTimes:
    _decode(engine, batch)  # It compiles or captures the buckets, and lets `auto` observe them.
    taken = [_decode(engine, batch) for _ in range(rounds)]
    return BatchTimes(batch, [ms for ms, _ in taken], taken[-1][1], engine.on_workers(_mode_in_force)[0])


def _decode(engine: Engine, batch: int) -> tuple[float, list[list[int]]]:
    """The mean milliseconds of the steps in which every request decodes, and the tokens."""
    new_tokens = min(_NEW_TOKENS, engine.max_length // 2)
    draw, length = random.Random(0), min(_PROMPT_TOKENS, engine.max_length - new_tokens)
    engine.rewind()
    for number in range(batch):
        engine.add(str(number), draw.choices(range(engine.vocab_size), k=length), new_tokens)
    tokens: dict[str, list[int]] = {}
    ends = []
    while engine.busy:
        outputs = engine.step()
        if len(outputs) == batch == len(tokens):
            ends.append(time.perf_counter())
        tokens.update((output.request_id, output.outputs[0].token_ids) for output in outputs)
    if len(ends) < 2:
        raise InputError(
            f"the engine never decoded {batch} requests together: use a smaller --batch, or a larger --max-model-len"
        )
    return 1e3 * (ends[-1] - ends[0]) / (len(ends) - 1), [list(tokens[name]) for name in sorted(tokens)]


def facts_of(engine: Engine) -> EngineFacts:
    model, parallel = engine.config.model_config, engine.config.parallel_config
    state, device = engine.on_workers(_bridge_of)[0]
    parts = [
        model.architectures[0],
        f"{model.hf_text_config.num_hidden_layers} layers",
        model.quantization or str(model.dtype).removeprefix("torch."),
        f"TP {parallel.tensor_parallel_size}",
        *["expert parallelism"] * parallel.enable_expert_parallel,
        *[f"PP {parallel.pipeline_parallel_size}"] * (parallel.pipeline_parallel_size > 1),
        _MODE_NAMES.get(state, state.value),
    ]
    software = ", ".join(f"{name} {installed_version(name) or 'absent'}" for name in _PACKAGES)
    on_gaudi = bool(device) and not is_emulated(bridge.version())
    return EngineFacts(
        ", ".join(parts),
        f"{software}, on {device if on_gaudi else 'CPUs'}.",
        "timed-on-Gaudi" if on_gaudi else "timed-on-CPU",
    )


def _bridge_of(_worker: object) -> tuple[bridge.State, str]:
    import torch

    state = bridge.state()
    return state, "" if state is bridge.State.ABSENT else torch.get_device_module("hpu").get_device_name()


def _mode_in_force(_worker: object) -> Mode:
    from hpu_tp.integrations.vllm.status import mode_in_force

    return mode_in_force(Settings.from_env())
