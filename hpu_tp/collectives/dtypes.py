"""How each dtype has to travel to arrive exactly."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from hpu_tp import bridge

_GLOO_SUMS = frozenset(
    {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.uint8, torch.int32, torch.int64}
)
_HCCL_SUMS = frozenset({torch.bfloat16, torch.float32})
_HCCL_EXCHANGES = _HCCL_SUMS | {torch.int32, torch.int64, torch.float8_e4m3fn, torch.float8_e5m2}


class Sums:
    """Sorts dtypes by how they are summed: by the backend, through fp32, or locally after a gather."""

    def __init__(self) -> None:
        # Where the bridge would cast, we do: its cast back costs a launch, and ours joins the next one.
        self._on_device = _HCCL_SUMS | {torch.float16} if bridge.sums_fp16() else _HCCL_SUMS

    def is_native(self, x: Tensor) -> bool:
        return x.dtype in (_GLOO_SUMS if x.is_cpu else self._on_device)


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """Autocast would round a `mul`, and make `cat` promote or refuse. Dynamo cannot trace the quicker form."""
    return torch.autocast(x.device.type, enabled=False) if is_compiling() else torch._C._DisableAutocast()


def fits_fp32(dtype: torch.dtype) -> bool:
    """Whether sums may go through fp32. The bridge sends all of them that way, and rounds integers above 2^24."""
    return dtype.itemsize <= 2 and (dtype.is_floating_point or dtype is torch.bool)


def is_exchanged_natively(x: Tensor) -> bool:
    """The bridge sends other dtypes through fp32 in an all-to-all."""
    return x.is_cpu or x.dtype in _HCCL_EXCHANGES


def sent_form(dtype: torch.dtype, count: int, on_host: bool) -> tuple[torch.dtype, int]:
    """The dtype and the number of values that travel for `count` of `dtype`.

    Neither HCCL nor gloo has int16. HCCL moves 1-byte values in pairs: given an odd count, the bridge resizes the
    caller's tensor or loses a byte.
    """
    if dtype is torch.int16:
        return torch.int32, count
    if dtype.itemsize == 1 and not on_host and count % 2 == 1:
        return dtype, count + 1
    return dtype, count


def sendable(x: Tensor, parts: int = 1) -> Tensor:
    """`x` itself if its equal parts can travel as they are, and otherwise a copy in which they can."""
    count = x.numel() // parts
    dtype, sent_count = sent_form(x.dtype, count, x.is_cpu)
    if sent_count == count:
        return x if dtype is x.dtype else x.to(dtype)
    rows = x.reshape(parts, count)
    with without_autocast(x):
        return torch.cat([rows, rows[:, :1]], dim=1)


def received(sent: Tensor, dtype: torch.dtype, parts: int, count: int) -> Tensor:
    """Undoes `sendable` for `parts` parts of `count` values each. The result is contiguous, in no set shape."""
    if sent.numel() != parts * count:
        return sent.view(parts, -1)[:, :count].contiguous()
    return sent if sent.dtype is dtype else sent.to(dtype)


def sum_of_parts(gathered: Tensor, like: Tensor) -> Tensor:
    """The device has no sum for uint8 or int16. It would fall back to the host, which a replay does not repeat."""
    rows = gathered.view(-1, like.numel())
    with without_autocast(like):
        return (rows.int() if rows.dtype.itemsize < 4 else rows).sum(0).to(like.dtype).view(like.shape)
