"""The user's own vLLM engine, started from their `vllm serve` options and stepped by hand.

`engine_job` is for the command. The rest is for the job's work, which runs in a process of its own.
"""

import contextlib
import importlib.util
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from msgspec import Struct

from hpu_tp.errors import InputError
from hpu_tp.launch.job import Job, Report, Request

Result = TypeVar("Result")

_REQUIRED = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # Otherwise the engine steps by itself, and timing decides each batch.
    "VLLM_SKIP_WARMUP": "true",  # A first pass over the requests warms the buckets that they use, and no others.
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "86400",  # So a step may have to compile. The job has a deadline.
}
_ON_ONE_HOST = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
_TOKENIZER_FILES = ("tokenizer", "tekken", "vocab")


class EngineChoice(Struct, frozen=True):
    """What follows `vllm serve`."""

    model: str
    options: tuple[str, ...] = ()


def require_vllm() -> None:
    if importlib.util.find_spec("vllm") is None:
        raise InputError(
            "--vllm needs vLLM, which this Python does not have: install hpu_tp beside your vLLM, "
            "or put scripts/emulate-vllm before the command"
        )


def engine_job(
    work: Callable[[Request], Iterator[Report]], request: Request, env: Mapping[str, str]
) -> Job[Request, Report]:
    """One process, in which `work` calls `started`. vLLM starts the ranks, so the caller must give a deadline."""
    require_vllm()
    return Job(work, request, nproc=1, emulate=False, env=env, own_ranks=True)


class Engine:
    """The same calls after `rewind` give the same batches, slots and cache blocks."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._scheduler = engine.engine_core.engine_core.scheduler
        self.config = engine.vllm_config
        self.max_length: int = self.config.model_config.max_model_len
        self.max_batch: int = self.config.scheduler_config.max_num_seqs
        self.vocab_size: int = self.config.model_config.get_vocab_size()

    @property
    def busy(self) -> bool:
        return bool(self._engine.has_unfinished_requests())

    def add(self, name: str, prompt: Sequence[int], tokens: int, logprobs: int | None = None) -> None:
        """A greedy request for exactly that many tokens."""
        from vllm import SamplingParams

        sampling = SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=logprobs, detokenize=False
        )
        self._engine.add_request(name, {"prompt_token_ids": list(prompt)}, sampling)

    def step(self) -> list[Any]:
        """vLLM's `RequestOutput` of each request that advanced. Asynchronous scheduling gives them a step late."""
        return list(self._engine.step())

    def rewind(self) -> None:
        """Call it when no request is left. The numbers of a request's cache blocks can decide its bucket."""
        while self._scheduler.has_requests() or self._engine.engine_core.engine_core.batch_queue:
            self._engine.step()
        self._engine.reset_prefix_cache()
        free = self._scheduler.kv_cache_manager.block_pool.free_block_queue
        free.append_n(sorted(free.popleft_n(free.num_free_blocks), key=lambda block: block.block_id))
        self.on_workers(_forget_moved_blocks)

    def on_workers(self, function: Callable[..., Result], *args: object) -> list[Result]:
        """Each rank's result of the module-level `function(worker, *args)`."""
        return list(self._engine.collective_rpc(function, args=args))


@contextlib.contextmanager
def started(choice: EngineChoice, check: Callable[[Any], None] = lambda config: None) -> Iterator[Engine]:
    """`check` gets the `VllmConfig` before the long start, and may refuse it."""
    os.environ.update({**_ON_ONE_HOST, **os.environ, **_REQUIRED})
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.engine.llm_engine import LLMEngine
    from vllm.v1.executor.abstract import Executor

    try:
        arguments = _parsed(choice)
        if arguments.data_parallel_size > 1:
            raise InputError("--vllm drives one engine, and data parallelism needs several: use a program of your own")
        folder = Path(arguments.tokenizer or choice.model)
        if folder.is_dir() and not any(file.name.startswith(_TOKENIZER_FILES) for file in folder.iterdir()):
            arguments.skip_tokenizer_init = True  # The prompts are token ids.
        # The server's context, since the defaults for the size of a batch depend on it.
        config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
        check(config)
        engine = LLMEngine(config, Executor.get_class(config), log_stats=False)
    except InputError:
        raise
    except (ValueError, OSError) as error:
        raise InputError(
            f"vLLM refuses the model {choice.model} or its options: {' '.join(str(error).split())}"
        ) from None
    try:
        yield Engine(engine)
    finally:
        engine.engine_core.shutdown()


def _parsed(choice: EngineChoice) -> Any:
    import vllm.engine.arg_utils as arg_utils

    class Parser(arg_utils.FlexibleArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise InputError(f"vLLM refuses the options after --: {message}")

    words = ["--model", choice.model, *choice.options]
    try:
        namespace = arg_utils.AsyncEngineArgs.add_cli_args(Parser()).parse_args(words)
    except InputError:  # They may include the server's own, such as --port. Its parser takes seconds to import.
        from vllm.entrypoints.cli.serve import make_arg_parser

        namespace = make_arg_parser(Parser()).parse_args(words)
    return arg_utils.AsyncEngineArgs.from_cli_args(namespace)


def _forget_moved_blocks(worker: Any) -> None:
    """vllm-gaudi's defragmenter keeps its renumbering of the blocks after their requests have gone."""
    defragmenter = getattr(worker.model_runner, "defragmenter", None)
    if defragmenter is not None and not defragmenter.used_blocks:
        defragmenter.fwd_mapping_table.clear()
        defragmenter.bwd_mapping_table.clear()
