"""A qkv_proj as the q/k factor must see it, whoever has quantized it: how to call it, and how it rounds its input."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from hpu_tp.models.qk_factor import FAINT, FP8, Projection, Rounded, on_host

Rounding = Callable[[Any, Tensor], Rounded]
"""Takes the layer, so that one function serves all layers and they can share compiled code."""

_GAUDI_OPS = ("vllm_gaudi.extension.ops", "vllm_hpu_extension.ops")
_SAME_OUTPUT = 0.015  # bf16 changes an output by 0.4% at most, and rounding the input to FP8 by about 2.7%.


def projection(layer: Any, rounding: Rounding) -> Projection:
    return Projection(lambda x: layer(x)[0], functools.partial(rounding, layer))


@torch.no_grad()
def rounding_of(layer: Any, x: Tensor) -> Rounding:
    """The layer's own rounding is the one that, done beforehand, makes no difference to its output."""
    exact = layer(x)[0].cpu().float()
    bias = layer(x * FAINT)[0].cpu().float()
    for rounding in _candidates(layer):
        rounded = on_host(rounding(layer, x)).to(x.dtype).to(x.device)
        if (layer(rounded)[0].cpu().float() - exact).norm() <= _SAME_OUTPUT * (exact - bias).norm():
            return rounding
    return _unrounded


def _candidates(layer: Any) -> Iterator[Rounding]:
    if hasattr(layer, "quant_input"):
        yield _neural_compressors
    elif getattr(getattr(layer, "weight", None), "dtype", None) == FP8:
        if getattr(layer, "input_scale", None) is not None and hasattr(torch.ops.hpu, "cast_to_fp8_v2"):
            yield _by_fixed_scale
        for name in _GAUDI_OPS:
            if quantize := getattr(sys.modules.get(name), "dynamic_quant", None):
                yield _by_token(quantize)


def _unrounded(layer: Any, x: Tensor) -> Rounded:
    return x, None


def _neural_compressors(layer: Any, x: Tensor) -> Rounded:
    rounded = layer.quant_input(x)
    if isinstance(rounded, tuple):  # A dynamic scale comes with the values.
        return rounded[0], rounded[1]
    if rounded.dtype == x.dtype:
        return rounded, None
    return rounded, layer.scale_input


def _by_fixed_scale(layer: Any, x: Tensor) -> Rounded:
    return torch.ops.hpu.cast_to_fp8_v2(x, 1.0 / layer.input_scale, False, False, FP8)[0], layer.input_scale


@functools.cache
def _by_token(quantize: Callable[[Tensor], Rounded]) -> Rounding:
    return lambda layer, x: quantize(x)
