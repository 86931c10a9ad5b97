"""vLLM's groups, loader and model on forked ranks, with no engine around them.

The engine's CPU worker cannot drive the emulated device, or compile layer by layer as the Gaudi runners do.
"""

import functools
import sys
import tempfile
from typing import NamedTuple

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    ensure_model_parallel_initialized,
    init_distributed_environment,
    tensor_model_parallel_all_reduce,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.platforms import current_platform

from hpu_tp import bridge, emulator
from hpu_tp.tracing.groups import intercept_collectives
from tests.integrations.vllm.platform import plain
from tests.integrations.vllm.processes import run_forked


class Step(NamedTuple):
    logprobs: torch.Tensor | None
    launches: int


def on_ranks(use, path, tp, env, emulate=False, **options):
    """Each rank's `use(vllm_config)`, with the plugins loaded and the groups made, and the ranks' log."""

    def job(rank, store):
        if emulate:
            sys.path.insert(0, str(emulator.FACE))
            bridge.load()
            torch.compiler.set_stance("force_eager")  # The runners turn Dynamo off in lazy mode.
        defaults = {"dtype": "float32", "max_model_len": 64, "enforce_eager": True, "skip_tokenizer_init": True}
        config = EngineArgs(path, tensor_parallel_size=tp, **defaults | options).create_engine_config()
        if emulate:
            type(current_platform).device_name = "hpu"
        with set_current_vllm_config(config), torch.no_grad():
            init_distributed_environment(tp, rank, f"file://{store}/store", rank, "hccl" if emulate else "gloo")
            ensure_model_parallel_initialized(tp, 1)
            return use(config)

    if emulate:
        env = emulator.environment({"PT_HPU_ENABLE_CACHE_METRICS": "1", **env})
    with tempfile.TemporaryDirectory() as store:
        return run_forked([functools.partial(job, rank, store) for rank in range(tp)], env)


def load(config):
    """On the CPU, as `--weights-load-device cpu` does on a Gaudi. Attention has no cache here."""
    model = get_model(vllm_config=config)
    for layer in model.model.layers:
        layer.self_attn.attn = plain.CausalAttention(layer.self_attn.head_dim)
    return model


class PlainExperts(torch.nn.Module):
    """MiniMax-M2's experts, from the weights that the runner's MoE layer loaded."""

    def __init__(self, block, count, reduces):
        super().__init__()
        weights = {name.rpartition(".")[2]: weight for name, weight in block.experts.named_parameters()}
        self.gate_up, self.down = weights["w13_weight"], weights["w2_weight"]
        self.bias, self.count, self.reduces = block.e_score_correction_bias, count, reduces

    def forward(self, hidden_states, router_logits):
        routing = plain.route(router_logits.sigmoid(), self.count, self.bias)
        partial = plain.experts(hidden_states, self.gate_up, self.down, *routing)
        return tensor_model_parallel_all_reduce(partial) if self.reduces else partial


def use_plain_experts(model, reduces=True):
    for layer in model.model.layers:
        block = layer.block_sparse_moe
        block.experts = PlainExperts(block, model.config.num_experts_per_tok, reduces)


def inputs(sequences, device="cpu"):
    tokens = torch.tensor(sequences)
    return tokens.to(device), torch.arange(tokens.shape[-1]).expand(tokens.shape).contiguous().to(device)


def emulated_steps(model, config, batches, logits_of=None):
    """Runs the first batch lazily, then captures it and replays the second.

    Returns the log-probabilities and launches of "lazy" and "replay", and the collectives of a step.
    """
    model.to("hpu")

    def step(batch):
        tokens, positions = inputs(batch, "hpu")
        before = bridge.launches()
        with set_forward_context(None, config):
            logits = (logits_of or model.compute_logits)(model(tokens, positions))
        launches = bridge.launches() - before
        return Step(None if logits is None else logits.cpu().log_softmax(-1), launches)

    def count(call, issue):
        collectives.append(call.kind)
        return issue()

    collectives = []
    with intercept_collectives(count):
        lazy = step(batches[0])
    bridge.wrap_in_hpu_graph(model, disable_tensor_cache=True)
    step(batches[0])
    return lazy, step(batches[1]), len(collectives)
