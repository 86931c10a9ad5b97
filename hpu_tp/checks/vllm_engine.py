"""The user's own vLLM engine, started from their `vllm serve` options and stepped by hand.

`Launcher` is for the command. The rest is for the job's work, which runs in one process for each replica.
"""

import argparse
import contextlib
import importlib.util
import os
import re
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from msgspec import Struct

from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.launch.job import Job, Report, Request
from hpu_tp.launch.rank_main import RANK_VARIABLE

Result = TypeVar("Result")

MOST_LOGPROBS = 20
_LOG_VARIABLE = "_HPU_TP_VLLM_LOG"
_WORKERS_ERROR = re.compile(r"\bERROR\b.*?\] (\S*(?:Error|Exception): .*)")
_OWN_ERROR = re.compile(r"^(?:\[rank\d+\]: )?(\S*(?:Error|Exception): .*)", re.MULTILINE)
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


class Launcher:
    """Starts the engines of one command. Their log outlives the `with` block only if something has failed."""

    def __init__(self, choice: EngineChoice) -> None:
        require_vllm()
        self.choice = choice
        self.has_failed = False
        self._replicas = _replicas_in(choice.options)
        self._last_start = 0

    def __enter__(self) -> "Launcher":
        descriptor, path = tempfile.mkstemp(prefix="hpu-tp-vllm-", suffix=".log")
        os.close(descriptor)
        self._log = Path(path)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, InputError) or not (error or self.has_failed):
            self._log.unlink()
        else:
            print(f"vLLM's log is in {self._log}", file=sys.stderr)

    def job(
        self, work: Callable[[Request], Iterator[Report]], request: Request, env: Mapping[str, str]
    ) -> Job[Request, Report]:
        """`work` calls `started`. vLLM starts the ranks, so the caller must give a deadline."""
        self._last_start = self._log.stat().st_size
        env = {**env, _LOG_VARIABLE: str(self._log), "VLLM_DP_SIZE": str(self._replicas)}
        if self._replicas > 1:
            with socket.create_server(("127.0.0.1", 0)) as free:
                env |= {"VLLM_DP_MASTER_IP": "127.0.0.1", "VLLM_DP_MASTER_PORT": str(free.getsockname()[1])}
        return Job(work, request, nproc=self._replicas, emulate=False, env=env, own_ranks=True)

    @contextlib.contextmanager
    def naming_causes(self) -> Iterator[None]:
        """For a job whose failure is raised."""
        try:
            yield
        except InputError:
            raise
        except HpuTpError as error:
            raise HpuTpError(self.cause_of_failure() or str(error)) from None

    def cause_of_failure(self) -> str | None:
        """Of the last job. A worker's error comes first, since the engine's own only says that a worker has failed."""
        text = self._log.read_bytes()[self._last_start :].decode(errors="replace")
        causes = _WORKERS_ERROR.findall(text) or _OWN_ERROR.findall(text)
        return f"vLLM failed: {causes[0].strip()}" if causes else None


def _replicas_in(options: Sequence[str]) -> int:
    """The number of processes must be known before any has imported vLLM. `configured` checks it."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--data-parallel-size", "--data_parallel_size", "-dp", type=int, default=1)
    try:
        return parser.parse_known_args(options)[0].data_parallel_size
    except argparse.ArgumentError as error:
        raise InputError(f"the options after -- are not valid: {error}") from None


class Engine:
    """The same calls after `rewind` give the same batches, slots and cache blocks."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._scheduler = engine.engine_core.engine_core.scheduler
        self.config = engine.vllm_config
        self.max_length: int = self.config.model_config.max_model_len
        self.max_batch: int = self.config.scheduler_config.max_num_seqs
        self.vocab_size: int = self.config.model_config.get_vocab_size()
        self.replica: int = self.config.parallel_config.data_parallel_rank
        self.is_quantized = bool(self.config.model_config.quantization) or "fp8" in self.config.cache_config.cache_dtype

    @property
    def busy(self) -> bool:
        """Whether any replica is. All must ask at the same step."""
        return bool(self._engine.has_unfinished_requests())

    def accepts(self, options: Mapping[str, Any]) -> bool:
        if "regex" in options and self.config.model_config.skip_tokenizer_init:
            return False
        return not (self.config.speculative_config and options.keys() & {"min_p", "logit_bias"})

    def add(self, name: str, prompt: Sequence[int], tokens: int, logprobs: int | None = None, **options: Any) -> None:
        """A request for that many tokens. It is greedy but for `options`: those of `SamplingParams`, and `regex`."""
        from vllm.sampling_params import SamplingParams, StructuredOutputsParams

        options = {"temperature": 0, "ignore_eos": True, "detokenize": False} | options
        if regex := options.pop("regex", None):
            options["structured_outputs"] = StructuredOutputsParams(regex=regex)
            options["detokenize"] = True
        sampling = SamplingParams(max_tokens=tokens, logprobs=logprobs, **options)
        self._engine.add_request(name, {"prompt_token_ids": list(prompt)}, sampling)
        # Another thread compiles the grammar, and timing must not decide at which step its request joins.
        for request in self._scheduler.requests.values() if regex else ():
            while request.structured_output_request and request.structured_output_request.grammar is None:
                time.sleep(0.01)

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
    config = configured(choice)
    check(config)
    from vllm.v1.engine.llm_engine import LLMEngine
    from vllm.v1.executor.abstract import Executor

    try:
        engine = LLMEngine(config, Executor.get_class(config), log_stats=False)
    except (ValueError, OSError, NotImplementedError) as error:
        raise _refusal(choice, error) from None
    try:
        yield Engine(engine)
    finally:
        engine.engine_core.shutdown()


def configured(choice: EngineChoice) -> Any:
    """The `VllmConfig` of this process's replica. It opens no device."""
    _prepare_process()
    from vllm.usage.usage_lib import UsageContext

    try:
        arguments = _parsed(choice)
        if arguments.data_parallel_size != int(os.environ.get("VLLM_DP_SIZE", 1)):
            raise InputError("hpu-tp must see --data-parallel-size itself: give it after --, and not in a file")
        # A replica that is stepped by hand takes its place from the variables.
        arguments.data_parallel_size = 1
        arguments.data_parallel_size_local = None
        arguments.max_logprobs = MOST_LOGPROBS
        arguments.logprobs_mode = "raw_logprobs"
        folder = Path(arguments.tokenizer or choice.model)
        if folder.is_dir() and not any(file.name.startswith(_TOKENIZER_FILES) for file in folder.iterdir()):
            arguments.skip_tokenizer_init = True  # The prompts are token ids.
        # The server's context, since the defaults for the size of a batch depend on it.
        config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
    except Exception as error:  # vLLM refuses with errors of many kinds.
        raise _refusal(choice, error) from None
    # With a reasoning parser, a grammar would otherwise wait for the end of the reasoning.
    config.structured_outputs_config.enable_in_reasoning = True
    return config


def _prepare_process() -> None:
    replica = os.environ.get(RANK_VARIABLE, "0")
    os.environ.update({**_ON_ONE_HOST, **os.environ, **_REQUIRED})
    if int(os.environ.get("VLLM_DP_SIZE", 1)) > 1:
        os.environ.update(VLLM_DP_RANK=replica, VLLM_DP_RANK_LOCAL=replica)
    if path := os.environ.get(_LOG_VARIABLE):
        with Path(path).open("ab") as log:
            os.dup2(log.fileno(), sys.stdout.fileno())
            os.dup2(log.fileno(), sys.stderr.fileno())


def _refusal(choice: EngineChoice, error: Exception) -> InputError:
    if isinstance(error, InputError):
        return error
    return InputError(f"vLLM refuses the model {choice.model} or its options: {' '.join(str(error).split())}")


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
