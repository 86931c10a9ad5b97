"""The bridge's own operators in `torch.ops.hpu`, as plain definitions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from hpu_tp.emulator.operators import dispatch

_ACTIVATIONS: dict[str, Callable[..., torch.Tensor]] = {"silu": F.silu, "gelu": F.gelu, "relu": F.relu}
_ROUTING = "Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights"
_OPTIONS = "bool permuted_weights, str activation, int experts_min, int experts_max"


def register(library: torch.library.Library) -> None:
    for name, weights, kernel in (
        ("mixture_of_experts", "Tensor[] w1, Tensor[] w2, Tensor[] w3", _mixture_of_experts),
        ("mixture_of_experts.fused_weights", "Tensor[] w12, Tensor[] w3", _fused_mixture_of_experts),
    ):
        library.define(f"{name}({_ROUTING}, {weights}, {_OPTIONS}) -> Tensor")
        library.impl(name, kernel, "CPU")
        library.impl(name, functools.partial(dispatch, f"hpu::{name}"), "PrivateUse1")


def _mixture_of_experts(
    hidden: torch.Tensor,
    routes: torch.Tensor,
    route_weights: torch.Tensor,
    gates: Sequence[torch.Tensor],
    ups: Sequence[torch.Tensor],
    downs: Sequence[torch.Tensor],
    permuted: bool,
    activation: str,
    first_expert: int,
    last_expert: int,
) -> torch.Tensor:
    project = F.linear if permuted else torch.matmul
    total = torch.zeros_like(hidden)
    for expert, gate, up, down in zip(range(first_expert, last_expert + 1), gates, ups, downs, strict=False):
        share = (route_weights * (routes == expert)).sum(-1).reshape(*hidden.shape[:-1], 1)
        total += share * project(_ACTIVATIONS[activation](project(hidden, gate)) * project(hidden, up), down)
    return total


def _fused_mixture_of_experts(*args: Any) -> torch.Tensor:
    """Each expert's gate and up projections come as one weight."""
    hidden, routes, route_weights, fused, downs, permuted, *options = args
    gates, ups = zip(*(weight.chunk(2, dim=0 if permuted else 1) for weight in fused), strict=True)
    return _mixture_of_experts(hidden, routes, route_weights, gates, ups, downs, permuted, *options)
