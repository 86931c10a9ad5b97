"""Runs one of MiniMax-M2's MoE blocks, and holds its routing, its range of experts and its sum against the plain maths.

The block's own op computes each expert, so it does not matter how the weights are quantized.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpu_tp.integrations.vllm import probing
from hpu_tp.integrations.vllm.hook_points import DeclinedError, find

_BF16_STEP = torch.finfo(torch.bfloat16).eps  # Some runners route in bf16.
_SHARE_TOLERANCE = 4 * _BF16_STEP
_PATH_TOLERANCE = 0.25  # Two ways to round to FP8 differ by about 0.05, and a wrong expert by 0.35 or more.
_SINGLE_TOKENS = 8


class Findings(NamedTuple):
    routes_plainly: bool
    computes_own_experts: bool
    summed: probing.Summed
    agrees_on_single_tokens: bool
    """A runner may have another path for small batches."""


class _Run(NamedTuple):
    logits: Tensor
    op_args: tuple[Any, ...]
    """The tokens, the experts chosen for each, their shares, and any options."""
    op_options: dict[str, Any]
    op_output: Tensor
    output: Tensor


def blocks_of(model: nn.Module, vllm_config: Any) -> list[Any]:
    if vllm_config.model_config.hf_text_config.model_type != "minimax_m2":
        raise DeclinedError("the model is not MiniMax-M2")
    blocks = [module for module in model.modules() if hasattr(module, "gate") and hasattr(module, "experts")]
    if not blocks:
        raise DeclinedError("it finds no MoE block")
    return blocks


def expert_layers(model: nn.Module) -> list[Any]:
    """The modules that hold experts, and vllm-gaudi's op for them."""
    return [module for module in model.modules() if "moe_op" in module._modules]


def own_experts(layer: Any) -> list[int]:
    """Those whose weights vLLM has loaded on this rank."""
    if layer.expert_map is None:
        return list(range(layer.global_num_experts))
    return [expert for expert, slot in enumerate(layer.expert_map.tolist()) if slot >= 0]


def examine(block: Any, vllm_config: Any) -> Findings:
    """Call it on all ranks of all replicas. They get the same findings."""
    group = probing.tensor_parallel_group()
    if vllm_config.parallel_config.data_parallel_size > 1:
        group = find("vllm.distributed", "get_ep_group")()
    ranks = probing.on_each_rank(lambda: _observe(block, vllm_config), group)
    routes, computes, agrees, shares, outputs = zip(*ranks, strict=True)
    return Findings(all(routes), all(computes), probing.how_summed(shares, outputs), all(agrees))


def _observe(block: Any, vllm_config: Any) -> tuple[bool, bool, bool, Tensor, Tensor]:
    config = vllm_config.model_config.hf_text_config
    if not (layers := expert_layers(block)):
        raise DeclinedError("its experts do not use vllm-gaudi's op")
    tokens = max(64, config.num_local_experts)
    x = probing.noise(tokens, config.hidden_size).to(vllm_config.model_config.dtype)
    with probing.undisturbed(block), probing.plain_collectives():
        run = _run(block, layers[0].moe_op, x, vllm_config)
        scores = run.logits.softmax(dim=-1) if config.scoring_func == "softmax" else run.logits.sigmoid()
        merits = scores + _routing_bias(block)
        routes = _routes_plainly(run, scores, merits, config.num_experts_per_tok)
        computes = _computes_own_experts(run, layers[0], config.num_local_experts)
        clear = _tokens_with_clear_choices(merits, config.num_experts_per_tok)
        alone = torch.cat([_call(block, x[token : token + 1], vllm_config) for token in clear])
    agrees = probing.is_close(alone, run.output[clear], _PATH_TOLERANCE)
    # With data parallelism the op has the same tokens once from each replica.
    return routes, computes, agrees, run.op_output[:tokens], run.output


def _call(block: Any, x: Tensor, vllm_config: Any) -> Tensor:
    def call(leading: tuple[int, ...]) -> Tensor:
        with probing.forward_context(vllm_config, len(x)):
            return block(x.view(*leading, -1).to(block.gate.weight.device))

    return probing.rows_on_host(probing.in_its_layout(call, 1, len(x)))


def _run(block: Any, op: nn.Module, x: Tensor, vllm_config: Any) -> _Run:
    seen: dict[str, Any] = {}

    def note_logits(gate: nn.Module, args: Any, result: Any) -> None:
        seen["logits"] = probing.rows_on_host(result[0])

    def note_op(op: nn.Module, args: Any, options: Any, result: Tensor) -> None:
        seen.update(op_args=args, op_options=options, op_output=probing.rows_on_host(result))

    with block.gate.register_forward_hook(note_logits), op.register_forward_hook(note_op, with_kwargs=True):
        output = _call(block, x, vllm_config)
    if "logits" not in seen or "op_args" not in seen:
        raise DeclinedError("the block does not call its gate and vllm-gaudi's op")
    return _Run(**seen, output=output)


def _routing_bias(block: Any) -> Tensor | float:
    for name, parameter in block.named_parameters():
        if name.endswith("e_score_correction_bias"):
            return parameter.cpu().float()
    return 0.0


def _routes_plainly(run: _Run, scores: Tensor, merits: Tensor, count: int) -> bool:
    """The bias helps to choose the experts, but not to weigh them. A near tie may go either way."""
    chosen = run.op_args[1].cpu().long()[: len(scores)]
    shares = probing.rows_on_host(run.op_args[2])[: len(scores)]
    if chosen.shape[1] != count:
        return False
    least_merit = merits.topk(count).values[:, -1:] - 2 * _BF16_STEP * merits.abs().max()
    if (merits.gather(1, chosen) < least_merit).any():
        return False
    expected = scores.gather(1, chosen)
    return probing.is_close(shares, expected / expected.sum(dim=1, keepdim=True), _SHARE_TOLERANCE)


def _computes_own_experts(run: _Run, layer: Any, experts: int) -> bool:
    """Gives each expert one token, and sees for which of them this rank's op has an answer."""
    x, chosen, shares, *rest = run.op_args
    in_turn = (torch.arange(len(chosen))[:, None] + torch.arange(chosen.shape[1])) % experts
    only_the_first = torch.zeros(shares.shape, dtype=shares.dtype)
    only_the_first[:, 0] = 1
    routing = in_turn.to(chosen.dtype).to(x.device), only_the_first.to(x.device)
    output = probing.rows_on_host(layer.moe_op(x, *routing, *rest, **run.op_options))
    answering = set(in_turn[output.any(dim=1), 0].tolist())
    own = own_experts(layer)
    # An expert in between may be silent by right. A range that is shifted or cut short loses one of its ends.
    return {own[0], own[-1]} <= answering <= set(own)


def _tokens_with_clear_choices(merits: Tensor, count: int) -> list[int]:
    """Rounding cannot send these to other experts."""
    ranked = merits.sort(descending=True).values
    lead = ranked[:, count - 1] - ranked[:, min(count, ranked.shape[1] - 1)]
    return lead.topk(_SINGLE_TOKENS).indices.tolist()
