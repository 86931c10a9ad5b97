"""What runs in an engine's own processes, where vLLM can be imported."""

import contextlib
import gc
import importlib
import importlib.metadata
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import set_guard_complete_hook

from hpu_tp import bridge
from hpu_tp.emulator import COUNTS
from tools.runner.checkpoints import PROMPTS, VOCABULARY

_EVERY_ENGINE_IMPORTS = (
    "vllm.entrypoints.llm",
    "vllm.v1.executor.multiproc_executor",
    "vllm.v1.core.sched.async_scheduler",
    "vllm.model_executor.models.minimax_m2",
    "vllm_gaudi.v1.worker.hpu_worker",
    "vllm_gaudi.v1.attention.backends.hpu_attn",
    "vllm_gaudi.distributed.device_communicators.hpu_communicator",
    "vllm_gaudi.models.minimax_m2",
)
_llm: Any = None
_totals: list[tuple[int, int, int]] = []


def preload() -> None:
    gc.disable()
    importlib.import_module("vllm.engine.arg_utils")
    if "vllm_gaudi" in sys.modules:  # The fork has a platform of its own.
        for plugin in importlib.metadata.entry_points(group="vllm.general_plugins"):
            if plugin.module == "vllm_gaudi":
                plugin.load()()
        for name in _EVERY_ENGINE_IMPORTS:
            with contextlib.suppress(ModuleNotFoundError):  # Not every release has them all.
                importlib.import_module(name)
    importlib.import_module("vllm.model_executor.layers.quantization").get_quantization_config("fp8")
    gc.freeze()
    gc.enable()


def start_llm(path: str, arguments: dict[str, Any]) -> None:
    from vllm import LLM

    global _llm
    _llm = LLM(path, **arguments)


def with_llm(function: Callable[..., Any], *args: Any) -> Any:
    return function(_llm, *args)


def on_workers(llm: Any, function: Callable[..., Any], *args: Any) -> list[Any]:
    return llm.collective_rpc(lambda worker: function(getattr(worker, "worker", worker), *args))


def generate(llm: Any, prompts: Sequence[list[int]], new_tokens: int) -> tuple[list[list[int]], Tensor]:
    """Some releases of vllm-gaudi give no log-probabilities, and the tensor is then empty."""
    outputs = _greedy(llm, prompts, new_tokens, logprobs=VOCABULARY)
    logprobs = [[[step[token].logprob for token in range(VOCABULARY)] for step in out.logprobs] for out in outputs]
    return [list(output.token_ids) for output in outputs], torch.tensor(logprobs)


def _greedy(llm: Any, prompts: Sequence[list[int]], new_tokens: int, **options: Any) -> list[Any]:
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=new_tokens, detokenize=False, ignore_eos=True, **options)
    requests = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
    return [request.outputs[0] for request in requests]


def count_decode_step(llm: Any) -> list[float]:
    """Half the difference between answers of 3 tokens and of 5, once their graphs have been captured."""
    totals = []
    for new_tokens in (3, 3, 5):
        _greedy(llm, PROMPTS, new_tokens)
        totals.append(torch.tensor(on_workers(llm, _device_totals)[0]))
    return ((totals[2] - 2 * totals[1] + totals[0]) / 2).tolist()


def _device_totals(worker: Any) -> tuple[int, int]:
    return bridge.launches(), COUNTS["collectives"]


def count_compiled_step(llm: Any) -> list[int]:
    """The median step of an answer that is long enough for replay to have begun."""
    on_workers(llm, _note_each_step)
    _greedy(llm, PROMPTS, 16)
    return torch.tensor(on_workers(llm, _stop_noting)[0]).diff(dim=0).median(dim=0).values.tolist()


def _note_each_step(worker: Any) -> None:
    execute = worker.execute_model
    checks: list[bool] = []

    def note_check(cache_hit: bool) -> bool:
        checks.append(cache_hit)
        return cache_hit

    def note_and_execute(*args: Any, **kwargs: Any) -> Any:
        _totals.append((COUNTS["collectives"], COUNTS["recipes"], len(checks)))
        return execute(*args, **kwargs)

    _totals.clear()
    worker.execute_model = note_and_execute
    set_guard_complete_hook(note_check)


def _stop_noting(worker: Any) -> list[tuple[int, int, int]]:
    del worker.execute_model
    set_guard_complete_hook(None)
    return _totals


def as_rank(path: str, arguments: dict[str, Any], store: str, function: Callable[[Any], Any]) -> Any:
    from vllm.config import set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.engine.arg_utils import EngineArgs

    rank, config = int(os.environ["RANK"]), EngineArgs(path, **arguments).create_engine_config()
    sizes = config.parallel_config
    with set_current_vllm_config(config), torch.no_grad():
        init_distributed_environment(sizes.world_size, rank, f"file://{store}", rank, "hccl")
        ensure_model_parallel_initialized(sizes.tensor_parallel_size, sizes.pipeline_parallel_size)
        return function(config)
