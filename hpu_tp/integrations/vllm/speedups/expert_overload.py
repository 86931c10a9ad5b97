"""Spares each uncompiled call of the FP8 experts a wait for the device.

vllm-gaudi leaves the choice of the operator's overload to torch, which tries each in turn. Its message for one that
does not fit prints a tensor, and so reads it. Inside a capture that read also costs every replay a launch.
"""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hpu_tp import bridge
from hpu_tp.integrations.vllm.hook_points import DeclinedError
from hpu_tp.integrations.vllm.parts import Part
from hpu_tp.integrations.vllm.probing import on_each_rank, tensor_parallel_group
from hpu_tp.integrations.vllm.speedups.expert_calls import bits_of, expert_layers, sample_call

_SCALE = "d_scale_hidden_states"


class _ByOverload:
    """Stands in for the operator's own search. torch still chooses, once for each set of keywords."""

    def __init__(self, search: Callable[..., Any]) -> None:
        self.search = search
        self.overloads: dict[tuple[str, ...], Callable[..., Any]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args or not isinstance(kwargs.get(_SCALE), Tensor):
            return self.search(*args, **kwargs)
        keywords = tuple(kwargs)
        if keywords not in self.overloads:
            without_values = tree_map_only(Tensor, lambda x: torch.empty(x.shape, device="meta"), kwargs)
            name = torch._C._jit_resolve_packet("hpu::mixture_of_experts", **without_values)
            self.overloads[keywords] = getattr(torch.ops.hpu.mixture_of_experts, name)
        return self.overloads[keywords](**kwargs)


class ExpertOverload(Part):
    name = "expert_overload"

    @torch.inference_mode()
    def after_loading(self) -> None:
        layers = expert_layers(self.model)
        if bridge.state() is bridge.State.EAGER and not self.vllm_config.model_config.enforce_eager:
            raise DeclinedError("compiled code chooses the overload only once")
        layer = next((layer for layer in layers if _has_fp8_weights(layer)), None)
        if layer is None:
            raise DeclinedError("only FP8 experts wait for the device")
        ours = _ByOverload(torch.ops.hpu.mixture_of_experts._op)
        on_each_rank(lambda: _prove(ours, layer), tensor_parallel_group())
        torch.ops.hpu.mixture_of_experts._op = ours

    def describe(self) -> str:
        return "The FP8 experts are called by their overload, with no wait for the device."


def _prove(ours: _ByOverload, layer: Any) -> None:
    arguments = sample_call(layer)
    expected = bits_of(layer.moe_op(*arguments))
    with patch.object(torch.ops.hpu.mixture_of_experts, "_op", ours):
        if bits_of(layer.moe_op(*arguments)) != expected:
            raise DeclinedError("the overload that torch names gave other bits")
    if not ours.overloads:
        raise DeclinedError("these experts do not wait for the device")


def _has_fp8_weights(layer: Any) -> bool:
    return any(weight.dtype is torch.float8_e4m3fn for weight in layer.parameters())
