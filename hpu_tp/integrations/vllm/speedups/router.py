"""Routes tokens without the stage that picks groups of experts, where there is one group, as in MiniMax-M2."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from hpu_tp.integrations.vllm.hook_points import DeclinedError, find, require_parameters
from hpu_tp.integrations.vllm.parts import Part
from hpu_tp.integrations.vllm.probing import noise, on_each_rank, tensor_parallel_group
from hpu_tp.integrations.vllm.speedups.expert_calls import bits_of

_HOME = "vllm_gaudi.ops.hpu_fused_moe"
_ROUTE = "select_experts_from_routed"
_TOKENS = 32


class OneGroupRouter(Part):
    name = "one_group_router"

    @torch.inference_mode()
    def after_loading(self) -> None:
        layers = [module for module in self.model.modules() if hasattr(module, "moe_op") and _has_one_group(module)]
        if not layers:
            raise DeclinedError("none chooses from a single group of experts")
        stock = find(_HOME, _ROUTE)
        require_parameters(stock, "layer", "hidden_states", "router_logits")
        if not all(on_each_rank(lambda: all(_agrees(stock, layer) for layer in layers), tensor_parallel_group())):
            raise DeclinedError("vllm-gaudi's router gave other results than a plain choice of the best experts")
        skip_group_stage(layers)
        self._routers = len(layers)

    def describe(self) -> str:
        return f"{self._routers} routers skip their choice among one group."


def skip_group_stage(layers: list[Any]) -> None:
    _take_over()
    for layer in layers:
        vars(layer)["hpu_tp_one_group"] = True


def _has_one_group(layer: Any) -> bool:
    return getattr(layer, "use_grouped_topk", False) and layer.num_expert_group == 1


def _route(layer: Any, router_logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's shares, and its experts. The bias moves the choice, and not the shares."""
    logits = router_logits.float()
    bias = layer.e_score_correction_bias
    scores = logits.sigmoid() if layer.scoring_func == "sigmoid" else logits.softmax(-1)
    if bias is None:
        shares, experts = scores.topk(layer.top_k, sorted=False)
    else:
        experts = (scores + bias).topk(layer.top_k, sorted=False).indices
        shares = scores.gather(1, experts)
    if layer.renormalize:
        shares = shares / shares.sum(-1, keepdim=True)
    if layer.routed_scaling_factor != 1:
        shares = shares * layer.routed_scaling_factor
    return shares, experts.to(torch.int32)


def _agrees(stock: Any, layer: Any) -> bool:
    config = layer.moe_config
    device = next(layer.parameters()).device
    hidden = noise(_TOKENS, config.hidden_dim).to(device, config.in_dtype)
    logits = noise(_TOKENS, layer.global_num_experts)
    logits[::2] = logits[::2].round()  # Ties must fall the same way too.
    logits = logits.to(device)
    return list(map(bits_of, _route(layer, logits))) == list(map(bits_of, stock(layer, hidden, logits)))


@functools.cache
def _take_over() -> None:
    stock = find(_HOME, _ROUTE)

    def route(layer: Any, hidden_states: Tensor, router_logits: Tensor) -> tuple[Tensor, Tensor]:
        if getattr(layer, "hpu_tp_one_group", False):
            return _route(layer, router_logits)
        return stock(layer, hidden_states, router_logits)

    for name, module in list(sys.modules.items()):
        if name.startswith("vllm_gaudi.") and vars(module).get(_ROUTE) is stock:
            vars(module)[_ROUTE] = route
