"""How each dtype has to travel to arrive exactly."""

import torch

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

    def is_native(self, x: torch.Tensor) -> bool:
        return x.dtype in (_GLOO_SUMS if x.is_cpu else self._on_device)


def fits_fp32(dtype: torch.dtype) -> bool:
    """Whether sums may go through fp32. The bridge sends all of them that way, and rounds integers above 2^24."""
    return dtype.itemsize <= 2 and (dtype.is_floating_point or dtype is torch.bool)


def is_exchanged_natively(x: torch.Tensor) -> bool:
    """The bridge sends other dtypes through fp32 in an all-to-all."""
    return x.is_cpu or x.dtype in _HCCL_EXCHANGES


def evened(x: torch.Tensor) -> torch.Tensor:
    """`x`, or else flat and one longer if it needs padding."""
    return padded(x.reshape(-1)) if needs_padding(x, x.numel()) else x


def padded(rows: torch.Tensor) -> torch.Tensor:
    """HCCL moves 1-byte values in pairs. Given an odd count, the bridge resizes the caller's tensor or loses a byte."""
    return torch.cat([rows, rows[..., :1]], dim=-1)


def needs_padding(x: torch.Tensor, count: int) -> bool:
    return count % 2 == 1 and x.dtype.itemsize == 1 and not x.is_cpu


def sum_of_rows(rows: torch.Tensor) -> torch.Tensor:
    """The device has no sum for uint8 or int16. It would fall back to the host, which a replay does not repeat."""
    return (rows.int() if rows.dtype.itemsize < 4 else rows).sum(0)
