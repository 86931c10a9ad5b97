"""Casts to and from FP8, and its matrix product."""

import torch

from hpu_tp.emulator.device import DEVICE
from hpu_tp.emulator.hpex import hpu_operator

Scale = torch.Tensor | float | None
_GAUDI2_E4M3_LIMIT = 240.0


def largest(dtype: torch.dtype) -> float:
    on_gaudi2 = dtype is torch.float8_e4m3fn and DEVICE.flags.generation == 2
    return _GAUDI2_E4M3_LIMIT if on_gaudi2 else torch.finfo(dtype).max


def saturated(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return values.clamp(-largest(dtype), largest(dtype)).to(dtype)


def scaled(tensor: torch.Tensor, scale: Scale) -> torch.Tensor:
    return tensor.float() if scale is None else tensor.float() * scale


def _cast_to_fp8(
    tensor: torch.Tensor,
    scale: Scale = None,
    stochastic_rounding: bool = False,
    is_amax: bool = False,
    dtype: torch.dtype | None = None,
    scale_shape: list[int] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    if scale_shape and isinstance(scale, torch.Tensor):
        scale = scale.reshape(scale_shape)
    amax = tensor.float().abs().amax() if is_amax else tensor.new_empty(0, dtype=torch.float32)
    return saturated(scaled(tensor, scale), dtype or torch.float8_e5m2), amax


def _cast_from_fp8(tensor: torch.Tensor, scale: Scale, dtype: torch.dtype) -> torch.Tensor:
    return scaled(tensor, scale).to(dtype)


def _gemm(
    left: torch.Tensor,
    transpose_left: bool,
    right: torch.Tensor,
    transpose_right: bool,
    addend: torch.Tensor | None,
    dtype: torch.dtype,
    left_scale: Scale = None,
    right_scale: Scale = None,
    bias: torch.Tensor | None = None,
    accumulate: bool = False,
) -> torch.Tensor:
    product = (left.mT if transpose_left else left).float() @ (right.mT if transpose_right else right).float()
    product = scaled(scaled(product, left_scale), right_scale)
    for term in (bias, addend if accumulate else None):
        if term is not None:
            product = product + term
    return product.to(dtype)


for _overload, _scale, _default in (("", "Tensor?", "=None"), (".scalar", "float", "")):
    hpu_operator(
        f"cast_to_fp8_v2{_overload}(Tensor input, {_scale} scale{_default}, bool stochastic_rounding=False, "
        "bool is_amax=False, ScalarType? dtype=None, int[]? scale_shape=None) -> (Tensor, Tensor)"
    )(_cast_to_fp8)
    hpu_operator(f"cast_from_fp8{_overload}(Tensor input, {_scale} scale, ScalarType out_dtype) -> Tensor")(
        _cast_from_fp8
    )
    hpu_operator(
        f"fp8_gemm_v2{_overload}(Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, ScalarType out_dtype, "
        f"{_scale} A_scale_inv{_default}, {_scale} B_scale_inv{_default}, Tensor? bias=None, bool accumulate=False) "
        "-> Tensor"
    )(_gemm)
