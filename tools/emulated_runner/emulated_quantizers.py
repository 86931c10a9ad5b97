"""Operators that only quantizers call: vllm-gaudi's for weights of four bits, and Intel's Neural Compressor."""

import torch

from hpu_tp.emulator.hpex import hpu_operator


def _unpacked(packed: torch.Tensor) -> torch.Tensor:
    """Each int32 holds eight neighbours in the last dimension, the first in its lowest bits."""
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=packed.device)
    return ((packed[..., None] >> shifts) & 15).flatten(-2)


@hpu_operator(
    "convert_from_uint4(Tensor input, Tensor scale, Tensor? zero_point, ScalarType out_dtype, "
    "Tensor? group_index=None) -> Tensor"
)
def _convert_from_uint4(
    packed: torch.Tensor,
    scale: torch.Tensor,
    zero_point: torch.Tensor | None,
    dtype: torch.dtype,
    group_index: torch.Tensor | None = None,
) -> torch.Tensor:
    """A row of `scale` serves a group of rows: those that `group_index` names, or else equally many neighbours."""
    values = _unpacked(packed).float()
    if group_index is None:
        group_index = torch.arange(len(values), device=values.device) // (len(values) // len(scale))
    if zero_point is not None:
        zero_point = zero_point if zero_point.is_floating_point() else _unpacked(zero_point)
        values = values - zero_point[group_index]
    return (values * scale[group_index].float()).to(dtype)


@hpu_operator(
    "calculate_scale_for_cast(Tensor input, int maxMode, int scaleMode, int reduceAxis=0, bool reduceKeepdim=False, "
    "float fullscale=1.0, float backoff=1.0) -> Tensor"
)
def _scale_for_cast(
    tensor: torch.Tensor,
    max_mode: int,
    rounds: int,
    axis: int = 0,
    keeps_axis: bool = False,
    full_scale: float = 1.0,
    backoff: float = 1.0,
) -> torch.Tensor:
    """`max_mode` 0 takes the input as the scale, 1 its largest magnitude, and 2 the largest along `axis`."""
    if max_mode:
        highest = tensor.abs().amax() if max_mode == 1 else tensor.abs().amax(axis, keeps_axis)
        # The floor, which rows of padding need, is that of Neural Compressor's own definition.
        tensor = (highest / (full_scale * backoff)).clamp(min=torch.finfo(torch.bfloat16).tiny)
    return tensor.log2().ceil().exp2() if rounds else tensor.clone()
