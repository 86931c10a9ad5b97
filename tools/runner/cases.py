"""The engines that `scripts/check-runner` starts, and how each is judged."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

import torch

from tools.runner import model_only
from tools.runner.checkpoints import PROMPTS, ROPE_THETA, TinyModel
from tools.runner.engines import Answers, EngineSetup, Rig
from tools.runner.forks import ForkFailedError

TOLERANCE = 1e-4
ROUNDED_TOLERANCE = 1.25
"""Where the runner rounds its activations: the typical error, as a multiple of that of the mode `off`."""
ROUNDED_LIMIT = 0.2
"""And by itself, since `off` could be as wrong. Rounding the activations to FP8 alone gives about 0.1."""

_AUTO = EngineSetup(mode="auto")
_EXPERT_PARALLEL = {"enable_expert_parallel": True}
SEVEN_EXPERTS = (("num_local_experts", 7),)
_FP8 = TinyModel(fp8="block")
_LONG_PROMPTS = [[(7 * index + prompt[0]) % 256 for index in range(300)] for prompt in PROMPTS]
# Rounding errors differ much from one sequence to the next, so two modes can be compared only over many.
_MANY_PROMPTS = [[(token + 37 * shift) % 256 for token in prompt] for shift in range(8) for prompt in PROMPTS]
_FEW_BUCKETS = {"max_model_len": 128, "max_num_batched_tokens": 128, "max_num_seqs": 2, "num_gpu_blocks_override": 4}


class EngineCase(NamedTuple):
    setup: EngineSetup
    prompts: list[list[int]] = PROMPTS


CASES = {
    "stock": EngineCase(replace(_AUTO, mode=None)),
    "off": EngineCase(replace(_AUTO, mode="off")),
    "safe-fused": EngineCase(replace(_AUTO, mode="safe", qk_norm="fused")),
    "safe-adaptive": EngineCase(replace(_AUTO, mode="safe")),
    "auto-adaptive": EngineCase(_AUTO),
    "llama": EngineCase(replace(_AUTO, fp32=False, model=TinyModel("Llama")), _MANY_PROMPTS),
    "tp4-ep": EngineCase(replace(_AUTO, tp=4, options=_EXPERT_PARALLEL)),
    "tp8": EngineCase(replace(_AUTO, tp=8, model=TinyModel(kv_heads=8))),
    "dp2": EngineCase(replace(_AUTO, dp=2, options=_EXPERT_PARALLEL)),
    "pp2": EngineCase(replace(_AUTO, options={"pipeline_parallel_size": 2})),
    "fp8": EngineCase(replace(_AUTO, fp32=False, model=_FP8), _MANY_PROMPTS),
    "fp8-blocks": EngineCase(
        replace(_AUTO, fp32=False, model=_FP8, env={"VLLM_HPU_FORCE_CHANNEL_FP8": "false"}), _MANY_PROMPTS
    ),
    "fp8-static": EngineCase(replace(_AUTO, fp32=False, model=TinyModel(fp8="static")), _MANY_PROMPTS),
    "int4": EngineCase(replace(_AUTO, model=TinyModel(int4=True))),
    "uneven-experts": EngineCase(replace(_AUTO, model=TinyModel(config=SEVEN_EXPERTS), options=_EXPERT_PARALLEL)),
    "chunked-prefill": EngineCase(
        replace(_AUTO, options={"enable_chunked_prefill": True, "max_num_batched_tokens": 128}), _LONG_PROMPTS
    ),
    "warm-up": EngineCase(replace(_AUTO, env={"VLLM_SKIP_WARMUP": "false"}, options=_FEW_BUCKETS)),
}
MODEL_ONLY_CASES = ["stock", "off", "safe-fused", "safe-adaptive", "auto-adaptive", "pp2"]


class CaseResult(NamedTuple):
    verdict: Literal["ok", "WRONG", "CRASH", "not run"]
    """`not run` is a crash that happens in the same way without hpu_tp."""
    detail: str
    log: str


def run_case(rig: Rig, case: EngineCase) -> CaseResult:
    try:
        with contextlib.closing(rig.start(case.setup)) as engine:
            answers, line = engine.generate(case.prompts), _status_table_in(engine.log)
            counts = (engine.decode_step() if case.setup.lazy else engine.compiled_decode_step())._asdict()
        if case.setup.fp32:
            passed, error = answers.error <= TOLERANCE, f"error {answers.error:.1e}"
        else:
            baseline = _answers_in_mode(rig, case, "off").typical_error
            passed = answers.typical_error <= min(ROUNDED_TOLERANCE * baseline, ROUNDED_LIMIT)
            error = f"typical error {answers.typical_error:.1e} (off: {baseline:.1e})"
    except ForkFailedError as crash:
        cause = _cause(crash)
        theirs = case.setup.mode is not None and _cause_without_plugin(rig, case) == cause
        return CaseResult("not run" if theirs else "CRASH", cause, str(crash))
    if not answers.logprobs.numel():
        error += " in the choice of tokens"
    detail = ", ".join([error, *(f"{count:g} {name.replace('_', ' ')}" for name, count in counts.items())])
    return _judged(case, passed, detail, line)


def run_model_only(rig: Rig, case: EngineCase) -> CaseResult:
    try:
        ranks, log = rig.on_ranks(case.setup, model_only.logprobs_of_prompt)
    except ForkFailedError as crash:
        return CaseResult("CRASH", _cause(crash), str(crash))
    expected = rig.checkpoint(case.setup.model).logprobs(PROMPTS[0][:1], [*PROMPTS[0][1:], 0])
    error, line = (torch.stack(ranks[-case.setup.tp :]) - expected).abs().max().item(), _status_table_in(log)
    return _judged(case, error <= TOLERANCE, f"error {error:.1e}", line)


def _status_table_in(log: str) -> str:
    return "\n".join(re.findall(r"hpu_tp: (?:mode|  ).*", log))


def _judged(case: EngineCase, passed: bool, detail: str, line: str) -> CaseResult:
    if bool(line) != bool(case.setup.mode):
        return CaseResult("WRONG", "the plugin's status table is missing", line)
    return CaseResult("ok" if passed else "WRONG", detail, line)


def _answers_in_mode(rig: Rig, case: EngineCase, mode: str | None) -> Answers:
    with contextlib.closing(rig.start(replace(case.setup, mode=mode))) as engine:
        return engine.generate(case.prompts)


def _cause_without_plugin(rig: Rig, case: EngineCase) -> str | None:
    try:
        _answers_in_mode(rig, case, None)
    except ForkFailedError as crash:
        return _cause(crash)
    return None


def _cause(crash: ForkFailedError) -> str:
    """A worker's own error, where there is one: the engine's only says that a worker has failed."""
    text = re.sub(r"\n +For further information.*", "", str(crash).strip())  # pydantic's last line.
    errors = re.findall(r"\bERROR [^\]]*\] ([\w.]*(?:Error|Exception|Unsupported)\b.*)", text)
    return errors[-1] if errors else text.splitlines()[-1]


def chosen(names: list[str], modes: list[str], layers: int, fork: bool) -> Iterator[tuple[str, str, EngineCase]]:
    for mode in modes:
        for name in names:
            setup, prompts = CASES[name]
            case = EngineCase(replace(setup, lazy=mode == "lazy", model=replace(setup.model, layers=layers)), prompts)
            yield mode, name, _for_the_fork(case) if fork and setup.model.family == "MiniMaxM2" else case


def _for_the_fork(case: EngineCase) -> EngineCase:
    """Its MiniMax-M2 reads a field that transformers 5 has moved, and rounds its routing to bf16 even in fp32."""
    options = {**case.setup.options, "hf_overrides": {"rope_theta": ROPE_THETA}}
    prompts = _MANY_PROMPTS if case.prompts is PROMPTS else case.prompts
    return EngineCase(replace(case.setup, fp32=False, options=options), prompts)
