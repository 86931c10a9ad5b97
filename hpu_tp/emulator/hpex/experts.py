"""The overloads of `mixture_of_experts`. The result has the dtype of the router's weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from hpu_tp.emulator.hpex import hpu_operator
from hpu_tp.emulator.hpex.fp8 import largest, saturated

Tensors = Sequence[torch.Tensor]
Projection = Callable[[int, torch.Tensor], torch.Tensor]
_ACTIVATIONS: dict[str, Callable[..., torch.Tensor]] = {"silu": F.silu, "gelu": F.gelu, "relu": F.relu}


def _overload(name: str, weights: str) -> Callable[[Any], Any]:
    return hpu_operator(
        f"mixture_of_experts{name}(Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, "
        f"{weights}, bool permuted_weights, str activation, int experts_min, int experts_max, *, "
        "int chunk_size=0, int total_experts=0) -> Tensor",
        lambda hidden, routes, shares, *rest, **tuning: shares.new_empty(hidden.shape),
    )


def _mix(
    hidden: torch.Tensor,
    routes: torch.Tensor,
    shares: torch.Tensor,
    widen: Projection,
    narrow: Projection,
    activation: str,
    first_expert: int,
    last_expert: int,
) -> torch.Tensor:
    """`widen` gives an expert's gate and up projections side by side. Each expert sees only its own tokens."""
    tokens = hidden.reshape(-1, hidden.shape[-1])
    routes, shares = routes.reshape(len(tokens), routes.shape[-1]), shares.reshape(len(tokens), shares.shape[-1])
    total = torch.zeros(tokens.shape, dtype=torch.float32)
    for expert in routes.unique().tolist():
        if first_expert <= expert <= last_expert:
            rows, slots = (routes == expert).nonzero(as_tuple=True)
            gate, up = widen(expert - first_expert, tokens[rows]).chunk(2, dim=-1)
            output = narrow(expert - first_expert, _ACTIVATIONS[activation](gate) * up)
            total.index_add_(0, rows, output.float() * shares[rows, slots, None].float())
    return total.to(shares.dtype).view(hidden.shape)


def _projection(weights: Tensors, permuted: bool, scales: Tensors | None = None) -> Projection:
    def project(expert: int, rows: torch.Tensor) -> torch.Tensor:
        weight = weights[expert].t() if permuted else weights[expert]
        return rows @ weight if scales is None else rows @ weight.float() * scales[expert].reshape(-1)

    return project


@_overload("", "Tensor[] w1, Tensor[] w2, Tensor[] w3")
def _separate(*args: Any, **tuning: int) -> torch.Tensor:
    hidden, routes, shares, gates, ups, downs, permuted, *options = args
    gate, up = _projection(gates, permuted), _projection(ups, permuted)

    def widen(expert: int, rows: torch.Tensor) -> torch.Tensor:
        return torch.cat([gate(expert, rows), up(expert, rows)], dim=-1)

    return _mix(hidden, routes, shares, widen, _projection(downs, permuted), *options)


@_overload(".fused_weights", "Tensor[] w12, Tensor[] w3")
def _fused(*args: Any, **tuning: int) -> torch.Tensor:
    hidden, routes, shares, fused, downs, permuted, *options = args
    return _mix(hidden, routes, shares, _projection(fused, permuted), _projection(downs, permuted), *options)


@_overload(
    ".fp8_fused_weights",
    "Tensor[] w12, Tensor[] w3, Tensor d_scale_hidden_states, Tensor[] d_scale_intermediate_hidden_states, "
    "Tensor[] d_scale_w12, Tensor[] d_scale_w3",
)
def _fp8(*args: Any, **tuning: int) -> torch.Tensor:
    """Without scales for the values between the projections, each token gets the scale that fills FP8's range."""
    hidden, routes, shares, fused, downs, scale, inner_scales, fused_scales, down_scales, permuted, *options = args
    down = _projection(downs, permuted, down_scales)

    def narrow(expert: int, rows: torch.Tensor) -> torch.Tensor:
        if inner_scales is None:
            inner = (rows.abs().amax(-1, keepdim=True) / largest(hidden.dtype)).clamp(min=1e-12)
        else:
            inner = inner_scales[expert].float()
        return down(expert, saturated(rows / inner, hidden.dtype).float() * inner)

    return _mix(hidden.float() * scale, routes, shares, _projection(fused, permuted, fused_scales), narrow, *options)


# torch tries the overloads in this order, which is the bridge's. It prints each tensor that it cannot take for a
# float, so a call of the next one that does not name it waits for the device here.
@_overload(
    ".fp8_fused_weights_scalars",
    "Tensor[] w12, Tensor[] w3, float d_scale_hidden_states, float[] d_scale_intermediate_hidden_states, "
    "float[] d_scale_w12, float[] d_scale_w3",
)
def _fp8_scalars(*args: Any, **tuning: int) -> torch.Tensor:
    return _fp8(*args[:5], *map(torch.tensor, args[5:9]), *args[9:])


@_overload(
    ".fp8_fused_weights_dynamic",
    "Tensor[] w12, Tensor[] w3, Tensor d_scale_hidden_states, Tensor[] d_scale_w12, Tensor[] d_scale_w3",
)
def _fp8_dynamic(*args: Any, **tuning: int) -> torch.Tensor:
    return _fp8(*args[:6], None, *args[6:])
