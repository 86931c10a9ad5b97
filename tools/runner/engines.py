"""Whole engines of vllm-gaudi on the emulator, each in processes of its own."""

import functools
import os
import re
import socket
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpu_tp.integrations.vllm.status import PartState
from tools.runner import inside
from tools.runner.checkpoints import NEW_TOKENS, PROMPTS, VOCABULARY, TinyCheckpoint, TinyModel
from tools.runner.forks import Fork, Template, call_all

_ROOT = Path(__file__).parents[2]
EMULATE_VLLM = _ROOT / "scripts" / "emulate-vllm"
OPTIONS = {
    "max_model_len": 512,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 512,
    "num_gpu_blocks_override": 32,
    "enable_prefix_caching": False,
    "skip_tokenizer_init": True,
    "max_logprobs": VOCABULARY,
}


@dataclass(frozen=True, kw_only=True)
class EngineSetup:
    mode: str | None = "safe"
    """None leaves the plugin inert."""
    qk_norm: str = ""
    """Blank leaves the default."""
    lazy: bool = True
    fp32: bool = True
    tp: int = 2
    dp: int = 1
    model: TinyModel = field(default_factory=TinyModel)
    env: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    """For `vllm.LLM`, over OPTIONS."""

    def variables(self) -> dict[str, str]:
        ours = {"HPU_TP_MODE": self.mode, "HPU_TP_QK_NORM": self.qk_norm} if self.mode else {}
        if self.arguments()["num_gpu_blocks_override"]:  # Otherwise the cache would take all of this.
            ours["HPU_EMULATOR_FREE_MIB"] = "2048"
        return {**ours, "HPU_EMULATOR_FP32": str(int(self.fp32)), **self.env}

    def arguments(self) -> dict[str, Any]:
        dtype = "float32" if self.fp32 else "bfloat16"
        return {**OPTIONS, "dtype": dtype, "tensor_parallel_size": self.tp, **self.options}


class Answers(NamedTuple):
    tokens: list[list[int]]
    logprobs: Tensor
    """Of the whole vocabulary: [prompt, new token, vocabulary]."""
    error: float
    """The largest distance of those from transformers', for the same tokens.

    Where the runner gives none, it is how far a chosen token falls short of transformers' choice.
    """
    typical_error: float
    """The median, which a rounding that changes a choice of expert hardly moves."""


class StepCounts(NamedTuple):
    launches: float
    collectives: float


class CompiledCounts(NamedTuple):
    collectives: float
    recipes: float
    guard_checks: float
    """How often Dynamo checks the guards of a compiled region."""


class ForkedEngine:
    """Functions are sent to it with cloudpickle, and must import vLLM in their bodies."""

    def __init__(self, forks: Sequence[Fork], checkpoint: TinyCheckpoint) -> None:
        self._forks, self.checkpoint = forks, checkpoint

    @property
    def log(self) -> str:
        return "".join(fork.log for fork in self._forks)

    @property
    def log_line(self) -> str:
        return log_line_in(self.log)

    @property
    def status(self) -> dict[str, PartState]:
        """Each part's (on, why), as the log has told them so far."""
        return status_in(self.log)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(llm, *args)`. Every data-parallel replica runs it, and the first one's result counts."""
        return call_all(self._forks, inside.with_llm, function, *args)[0]

    def on_workers(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Each worker's `function(worker, *args)`."""
        replicas = call_all(self._forks, inside.with_llm, inside.on_workers, function, *args)
        return [result for replica in replicas for result in replica]

    def generate(self, prompts: Sequence[list[int]] = PROMPTS, new_tokens: int = NEW_TOKENS) -> Answers:
        """Greedily."""
        tokens, logprobs = self.call(inside.generate, prompts, new_tokens)
        expected = torch.stack([self.checkpoint.logprobs(*pair) for pair in zip(prompts, tokens, strict=True)])
        if logprobs.numel():
            errors = (logprobs - expected).abs().nan_to_num(torch.inf)
        else:
            errors = expected.amax(-1) - expected.gather(-1, torch.tensor(tokens)[..., None])[..., 0]
        return Answers(tokens, logprobs, errors.max().item(), errors.median().item())

    def decode_step(self) -> StepCounts:
        """What the first worker's device does in a whole steady step of a greedy batch, sampling included."""
        return StepCounts(*self.call(inside.count_decode_step))

    def compiled_decode_step(self) -> CompiledCounts:
        return CompiledCounts(*self.call(inside.count_compiled_step))

    def pause(self) -> None:
        for fork in self._forks:
            fork.pause()

    def close(self) -> None:
        for fork in self._forks:
            fork.close()


class Rig:
    """Starts engines under `scripts/emulate-vllm`, with `env` added to the variables that are not about serving."""

    def __init__(self, folder: Path, env: Mapping[str, str], preload: Callable[[], None] = inside.preload) -> None:
        self._folder, self._preload = folder, preload
        inherited = {
            name: text for name, text in os.environ.items() if not name.startswith(("HPU_TP_", "PT_", "VLLM_"))
        }
        self.env = {**inherited, "PT_HPU_ENABLE_CACHE_METRICS": "1", "VLLM_RPC_BASE_PATH": str(folder), **env}
        # An engine imports the functions that it is sent, from the tools or the tests.
        self.env["PYTHONPATH"] = os.pathsep.join(filter(None, [self.env.get("PYTHONPATH"), str(_ROOT)]))
        self._templates: dict[bool, Template] = {}
        self._checkpoints: dict[TinyModel, TinyCheckpoint] = {}

    def checkpoint(self, model: TinyModel) -> TinyCheckpoint:
        if model not in self._checkpoints:
            self._checkpoints[model] = TinyCheckpoint(model, self._folder / f"model-{len(self._checkpoints)}")
        return self._checkpoints[model]

    def template(self, lazy: bool) -> Template:
        """The bridge takes its mode when it is imported, so each mode has its own."""
        if lazy not in self._templates:
            env = self.env | {"PT_HPU_LAZY_MODE": str(int(lazy)), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
            log = self._folder / ("lazy.log" if lazy else "compile.log")
            self._templates[lazy] = Template([str(EMULATE_VLLM)], env, log, self._preload)
        return self._templates[lazy]

    def start(self, setup: EngineSetup, prepare: Callable[[], None] | None = None) -> ForkedEngine:
        """`prepare` runs first, before vLLM loads its plugins. The workers inherit what it changes."""
        template, checkpoint = self.template(setup.lazy), self.checkpoint(setup.model)
        forks = [template.fork(setup.variables() | replica) for replica in _replicas(setup.dp)]
        engine = ForkedEngine(forks, checkpoint)
        try:
            if prepare:
                call_all(forks, prepare)
            call_all(forks, inside.start_llm, checkpoint.path, setup.arguments())
        except BaseException:
            engine.close()
            raise
        return engine

    def on_ranks(self, setup: EngineSetup, function: Callable[[Any], Any]) -> tuple[list[Any], str]:
        """Each rank's `function(vllm_config)`, and their log. They have vLLM's plugins and groups, and no engine."""
        template, checkpoint = self.template(setup.lazy), self.checkpoint(setup.model)
        ranks = range(setup.tp * setup.options.get("pipeline_parallel_size", 1))
        forks = [template.fork(setup.variables() | {"RANK": str(rank)}) for rank in ranks]
        store = str(self._folder / f"store-{uuid.uuid4().hex}")
        join = functools.partial(inside.as_rank, checkpoint.path, setup.arguments(), store)
        try:
            return call_all(forks, join, function), "".join(fork.log for fork in forks)
        finally:
            for fork in forks:
                fork.close()

    def close(self) -> None:
        for template in self._templates.values():
            template.close()


def log_line_in(log: str) -> str:
    """The heading of the status table, or "" if there is none."""
    return "\n".join(re.findall("hpu_tp: mode[^\r\n]*", log))


def status_in(log: str) -> dict[str, PartState]:
    rows = re.findall(r"hpu_tp:   (\w+) +(on|off)\b *([^\r\n]*)", log)
    status = {name: PartState(word == "on", why) for name, word, why in rows}
    for name, why in re.findall(r"hpu_tp: (\w+) is now off, because ([^\r\n]*)\.", log):
        status[name] = PartState(False, why)
    return status


def _replicas(count: int) -> list[dict[str, str]]:
    if count == 1:
        return [{}]
    shared = {"VLLM_DP_SIZE": str(count), "VLLM_DP_MASTER_IP": "127.0.0.1", "VLLM_DP_MASTER_PORT": str(free_port())}
    return [shared | {"VLLM_DP_RANK": str(rank), "VLLM_DP_RANK_LOCAL": str(rank)} for rank in range(count)]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
