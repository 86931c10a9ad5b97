"""The engines that `scripts/check-runner` starts, and how each is judged."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from hpu_tp.checks.runner.checkpoints import PROMPTS, TinyModel
from hpu_tp.checks.runner.engines import Answers, EngineSetup, Rig, StepCounts
from hpu_tp.checks.runner.forks import ForkFailedError

TOLERANCE = 1e-4
ROUNDED_TOLERANCE = 1.25
"""Where the runner rounds its activations: the typical error, as a multiple of that of the mode `off`."""

_AUTO = EngineSetup(mode="auto")
_EXPERT_PARALLEL = {"enable_expert_parallel": True}
_FP8 = TinyModel(fp8="block")
_LONG_PROMPTS = [[(7 * index + prompt[0]) % 256 for index in range(300)] for prompt in PROMPTS]
_FEW_BUCKETS = {"max_model_len": 128, "max_num_batched_tokens": 128, "max_num_seqs": 2, "num_gpu_blocks_override": 4}


class Case(NamedTuple):
    setup: EngineSetup
    prompts: list[list[int]] = PROMPTS


CASES = {
    "stock": Case(replace(_AUTO, mode=None)),
    "off": Case(replace(_AUTO, mode="off")),
    "safe-fused": Case(replace(_AUTO, mode="safe", qk_norm="fused")),
    "safe-adaptive": Case(replace(_AUTO, mode="safe")),
    "auto-adaptive": Case(_AUTO),
    "llama": Case(replace(_AUTO, model=TinyModel("Llama"))),
    "tp4-ep": Case(replace(_AUTO, tp=4, options=_EXPERT_PARALLEL)),
    "tp8": Case(replace(_AUTO, tp=8, model=TinyModel(kv_heads=8))),
    "dp2": Case(replace(_AUTO, dp=2, options=_EXPERT_PARALLEL)),
    "pp2": Case(replace(_AUTO, options={"pipeline_parallel_size": 2})),
    "fp8": Case(replace(_AUTO, fp32=False, model=_FP8)),
    "fp8-blocks": Case(replace(_AUTO, fp32=False, model=_FP8, env={"VLLM_HPU_FORCE_CHANNEL_FP8": "false"})),
    "chunked-prefill": Case(
        replace(_AUTO, options={"enable_chunked_prefill": True, "max_num_batched_tokens": 128}), _LONG_PROMPTS
    ),
    "warm-up": Case(replace(_AUTO, env={"VLLM_SKIP_WARMUP": "false"}, options=_FEW_BUCKETS)),
}


class CaseResult(NamedTuple):
    verdict: Literal["ok", "WRONG", "CRASH", "not run"]
    """`not run` is a crash that happens without hpu_tp too."""
    detail: str
    log: str


def run_case(rig: Rig, case: Case) -> CaseResult:
    try:
        answers, counts, line = _measure(rig, case)
        if case.setup.fp32:
            passed, error = answers.error <= TOLERANCE, f"error {answers.error:.1e}"
        else:
            baseline = _measure(rig, _in_mode(case, "off"))[0].typical_error
            passed = answers.typical_error <= ROUNDED_TOLERANCE * baseline
            error = f"typical error {answers.typical_error:.1e} (off: {baseline:.1e})"
    except ForkFailedError as crash:
        theirs = case.setup.mode is not None and _crashes(rig, _in_mode(case, None))
        return CaseResult("not run" if theirs else "CRASH", str(crash).strip().splitlines()[-1], str(crash))
    if bool(line) != bool(case.setup.mode):
        return CaseResult("WRONG", "the plugin's log line is missing", line)
    detail = f"{error}, {counts.launches:g} launches, {counts.collectives:g} collectives"
    return CaseResult("ok" if passed else "WRONG", detail, line)


def _measure(rig: Rig, case: Case) -> tuple[Answers, StepCounts, str]:
    with contextlib.closing(rig.start(case.setup)) as engine:
        return engine.generate(case.prompts), engine.decode_step(), engine.log_line


def _crashes(rig: Rig, case: Case) -> bool:
    try:
        _measure(rig, case)
    except ForkFailedError:
        return True
    return False


def _in_mode(case: Case, mode: str | None) -> Case:
    return case._replace(setup=replace(case.setup, mode=mode))


def chosen(names: list[str], modes: list[str], layers: int) -> Iterator[tuple[str, str, Case]]:
    for mode in modes:
        for name in names:
            setup = CASES[name].setup
            setup = replace(setup, lazy=mode == "lazy", model=replace(setup.model, layers=layers))
            yield mode, name, CASES[name]._replace(setup=setup)
