"""Runs a real vLLM engine on the tests' platform."""

import contextlib
import functools
import gc
from dataclasses import dataclass

import torch
from vllm import LLM, SamplingParams
from vllm.distributed import get_tp_group

from tests.integrations.vllm.checkpoints import NEW_TOKENS, PROMPTS
from tests.integrations.vllm.processes import run_forked

OPTIONS = {
    "enforce_eager": True,
    "kv_cache_memory_bytes": 2**24,
    "max_model_len": 64,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 64,
    "enable_prefix_caching": False,
}


@dataclass(frozen=True)
class Generation:
    tokens: list
    logprobs: torch.Tensor
    """Of every token of the vocabulary, at each generated position: [prompt, position, token]."""
    collectives: list
    """On rank 0, for each step: the prefill, then the decodes."""
    log: str


class Probe:
    """vLLM mixes this into its workers, so that the tests can look inside them."""

    def count_collectives(self):
        from hpu_tp.tracing.groups import intercept_collectives

        def count(call, issue):
            self.counts[-1] += 1
            return issue()

        self.counts, self.interception = [], contextlib.ExitStack()
        self.get_model().register_forward_pre_hook(lambda *_: self.counts.append(0))
        self.interception.enter_context(intercept_collectives(count))

    def counted_collectives(self):
        self.interception.close()
        return self.counts

    def spoil_projections(self):
        for name, parameter in self.get_model().named_parameters():
            if "qkv_proj" in name or "k_norm" in name:
                parameter.data.fill_(torch.nan)

    def communicator_class(self):
        return type(get_tp_group().device_communicator).__name__


def with_engine(use, model, tp, env, **options):
    """Returns `use(llm)`, and the log of all the engine's processes."""

    def job():
        torch.compiler.set_stance("force_eager")  # vLLM would compile a few helpers in every worker.
        gc.unfreeze = lambda: None  # Or each worker spends a second at exit, collecting what it inherited.
        probe = f"{__name__}.Probe"
        llm = LLM(
            model, tensor_parallel_size=tp, worker_extension_cls=probe, **{"dtype": "float32", **OPTIONS, **options}
        )
        result = use(llm)
        llm.llm_engine.engine_core.shutdown()
        return result

    (result,), log = run_forked([job], env)
    return result, log


def generate(checkpoint, tp, env, **options):
    result, log = with_engine(greedy, checkpoint.path, tp, env, skip_tokenizer_init=True, max_logprobs=-1, **options)
    return Generation(*result, log)


def greedy(llm):
    llm.collective_rpc("count_collectives")
    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=256, detokenize=False)
    requests = llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], sampling, use_tqdm=False)
    outputs = [request.outputs[0] for request in requests]
    logprobs = [[[step[token].logprob for token in range(256)] for step in output.logprobs] for output in outputs]
    counts = llm.collective_rpc("counted_collectives")[0]
    return [list(output.token_ids) for output in outputs], torch.tensor(logprobs), counts


@functools.cache
def preload():
    """Imports what every engine would otherwise import for itself."""
    import vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors
    import vllm.v1.executor.multiproc_executor  # noqa: F401
    from vllm import ModelRegistry
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.model_executor.models.llama import LlamaForCausalLM
    from vllm.model_executor.models.minimax_m2 import MiniMaxM2ForCausalLM
    from vllm.model_executor.models.mixtral import MixtralForCausalLM
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

    from tests.integrations.vllm.platform import attention, kernels, worker  # noqa: F401

    get_quantization_config("fp8")
    # Given a class, the registry need not start a process to inspect it.
    for model in (LlamaForCausalLM, MiniMaxM2ForCausalLM, MixtralForCausalLM, Qwen3MoeForCausalLM):
        ModelRegistry.register_model(model.__name__, model)
    gc.freeze()
