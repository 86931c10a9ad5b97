"""The fused layers, such as the RMS norm and attention, with the functions through which programs call them."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hpu_tp.emulator.hpex import hpu_operator
from hpu_tp.emulator.unsupported import NotEmulatedError


class RotaryPosEmbeddingMode(enum.Enum):
    BLOCKWISE = 0
    PAIRWISE = 1


def _call(operator: Callable[..., Any], definition: Callable[..., Any], *args: Any) -> Any:
    """The operators have no backward here, so training takes the definition apart on the device."""
    trains = torch.is_grad_enabled() and any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args)
    return definition(*args) if trains else operator(*args)


def _like_first(tensor: torch.Tensor, *rest: Any) -> torch.Tensor:
    return tensor.new_empty(tensor.shape)


@hpu_operator(
    "rms_norm(Tensor data_in, Tensor gamma, float epsilon) -> (Tensor, Tensor)",
    lambda tensor, *rest: (_like_first(tensor), tensor.new_empty((*tensor.shape[:-1], 1), dtype=torch.float32)),
)
def _rms_norm(tensor: torch.Tensor, weight: torch.Tensor, epsilon: float) -> tuple[torch.Tensor, torch.Tensor]:
    inverse = torch.rsqrt(tensor.float().square().mean(-1, keepdim=True) + epsilon)
    return (tensor * inverse * weight).to(tensor.dtype), inverse


class FusedRMSNorm:
    @staticmethod
    def apply(tensor: torch.Tensor, weight: torch.Tensor, epsilon: float, *tuning: Any) -> torch.Tensor:
        return _call(torch.ops.hpu.rms_norm, _rms_norm, tensor, weight, epsilon)[0]


@hpu_operator(
    "rotary_pos_embedding(Tensor input, Tensor sin, Tensor cos, Tensor? position_ids, int offset, int mode) -> Tensor",
    _like_first,
)
def _rotate(
    tensor: torch.Tensor, sin: torch.Tensor, cos: torch.Tensor, positions: torch.Tensor | None, offset: int, mode: int
) -> torch.Tensor:
    if positions is not None:
        sin, cos = (table.reshape(-1, table.shape[-1])[positions].unsqueeze(1) for table in (sin, cos))
    elif offset:
        sin, cos = (table[offset : offset + len(tensor)] for table in (sin, cos))
    wide = tensor.float()
    if mode == RotaryPosEmbeddingMode.PAIRWISE.value:
        turned = torch.stack([-wide[..., 1::2], wide[..., ::2]], dim=-1).flatten(-2)
    else:
        first, second = wide.chunk(2, dim=-1)
        turned = torch.cat([-second, first], dim=-1)
    return (wide * cos + turned * sin).to(tensor.dtype)


def apply_rotary_pos_emb(
    tensor: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    position_ids: torch.Tensor | None = None,
    offset: int = 0,
    mode: RotaryPosEmbeddingMode = RotaryPosEmbeddingMode.BLOCKWISE,
) -> torch.Tensor:
    dtype = torch.float32 if torch.float32 in (cos.dtype, sin.dtype) else tensor.dtype
    tensors = (tensor.to(dtype), sin.to(dtype), cos.to(dtype))
    return _call(torch.ops.hpu.rotary_pos_embedding, _rotate, *tensors, position_ids, offset, mode.value)


class RotaryPosEmbeddingHelperV2:
    apply = staticmethod(apply_rotary_pos_emb)


@hpu_operator(
    "fused_sdpa(Tensor q, Tensor k, Tensor v, Tensor? attention_mask, bool is_causal, float scale, "
    "Tensor? valid_seq_len, bool pads_left, int[] window) -> Tensor",
    lambda query, key, value, *rest: query.new_empty((*query.shape[:-1], value.shape[-1])),
)
def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    scale: float,
    lengths: torch.Tensor | None,
    pads_left: bool,
    window: Sequence[int],
) -> torch.Tensor:
    if query.dim() == 4 and (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
    scores = query.float() @ key.float().mT * scale
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype is torch.bool else scores + mask
    queries, keys = scores.shape[-2:]
    columns = torch.arange(keys, device=query.device)
    behind = torch.arange(keys - queries, keys, device=query.device)[:, None] - columns
    if is_causal or window[1] >= 0:
        scores = scores.masked_fill(-behind > (0 if is_causal else window[1]), -math.inf)
    if window[0] >= 0:
        scores = scores.masked_fill(behind > window[0], -math.inf)
    if lengths is not None:
        lengths = lengths.reshape(-1, *[1] * (scores.dim() - 1))
        scores = scores.masked_fill(columns < keys - lengths if pads_left else columns >= lengths, -math.inf)
    weights = scores.softmax(-1).masked_fill(scores.amax(-1, keepdim=True) == -math.inf, 0)
    return (weights @ value.float()).to(query.dtype)


class FusedSDPA:
    @staticmethod
    def apply(
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None = None,
        dropout: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        softmax_mode: str = "None",
        recompute: bool | None = None,
        lengths: torch.Tensor | None = None,
        padding_side: str = "left",
        returns_dropout_mask: bool = False,
        returns_weights: bool = False,
        window: Sequence[int] = (-1, -1),
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if dropout or returns_dropout_mask or returns_weights or sinks is not None:
            raise NotEmulatedError("FusedSDPA with dropout, sinks or more than one result")
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        options = (is_causal, scale, lengths, padding_side.lower() == "left", list(window))
        return _call(torch.ops.hpu.fused_sdpa, _attend, query, key, value, mask, *options)
