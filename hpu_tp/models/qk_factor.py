"""The mean squares of all heads of q and k, from a rank's own input and with no collective.

For a projection W and the triangular factor R of WᵀW, |Wx| = |Rx|. R has only as many rows as x has channels, and half
of it is zero. `fill` makes it by calling the layers themselves, so it does not matter how they store their weights.
"""

import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from hpu_tp import bridge
from hpu_tp.models.qk_norm import QkNorm

STRIPS = 4
"""The triangle is kept as this many strips of rows, each without the zeros to its left: 5/8 of the square."""
AT_ONCE = 2
"""Layers that each rank factorises side by side. vLLM gives torch one thread, and each layer needs host memory."""
FAINT = 2.0**-50
"""Stands for an input of zero, from which a layer that scales each token might make NaN."""
FP8 = torch.float8_e4m3fn
_FP8_LARGEST = 208  # A Gaudi 2's FP8 ends at 240, and `_rounded_to_fp8` needs room to adjust.

Rounded = tuple[Tensor, Tensor | float | None]
"""An input as a layer multiplies it: the values, and the scale that they stand with, if any."""


def unrounded(x: Tensor) -> Rounded:
    return x, None


def on_host(rounded: Rounded) -> Tensor:
    """Widened on the host, since a Gaudi's compiler may cancel two casts in a row."""
    values, scale = (part.cpu().float() if isinstance(part, Tensor) else part for part in rounded)
    return torch.as_tensor(values) * (1 if scale is None else scale)


def _without_constant_scale(values: Tensor, scale: Tensor | float | None) -> Rounded:
    """A scale that stays on the host is a constant. The factor has it folded in, so no step needs to upload it."""
    if isinstance(scale, Tensor) and scale.device.type == values.device.type:
        return values, scale
    return values, None


class Peers(Protocol):
    """The other ranks, as a model reaches them: through a Communicator, or the stock calls."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def all_reduce(self, tensor: Tensor, /) -> Tensor: ...
    def all_gather(self, tensor: Tensor, /, dim: int = -1) -> Tensor: ...


class Projection(NamedTuple):
    """One layer on this rank, for inputs of [tokens, channels]. `apply` gives its heads of q, then of k, then anything.

    A layer that quantizes its input normalises the result of that, so the factor must get the same `rounded` values.
    """

    apply: Callable[[Tensor], Tensor]
    rounded: Callable[[Tensor], Rounded] = unrounded


def strip_shapes(rows: int, width: int) -> list[tuple[int, int]]:
    """A projection with few rows, such as k's under grouped-query attention, is smaller than its triangle."""
    height = math.ceil(width / STRIPS)
    triangle = [(min(height, left), left) for left in range(width, 0, -height)]
    return triangle if sum(map(math.prod, triangle)) < rows * width else [(rows, width)]


class _Part(NamedTuple):
    """The factor of q or of k, in fp32. The squares of `scale * strips @ x + offset` sum to the mean square."""

    strips: list[Tensor]
    scale: float
    offsets: list[Tensor]
    """One for each strip, and a last one for the part of the bias that no input can cancel."""


def _part_of(weight: Tensor, is_fp8: bool) -> _Part:
    """The last column of `weight` is the bias."""
    rows = weight.shape[0]
    width = weight.shape[1] - 1
    shapes = strip_shapes(rows, width)
    if shapes != [(rows, width)]:
        # QR gives the Cholesky factor of WᵀW without forming that, so low rank and cancellation do it no harm.
        weight = torch.linalg.qr(weight, mode="r").R
    heights = [height for height, _ in shapes]
    *bands, last = functional.pad(weight, (0, 0, 0, sum(heights) + 1 - len(weight))).split([*heights, 1])
    # One large channel would meet one large entry, and inherit its whole rounding error. A rotation keeps every
    # length and spreads that entry over the strip's rows, whose errors then average out.
    bands = [_rotation(height) @ band[:, width - kept :] for band, (height, kept) in zip(bands, shapes, strict=True)]
    strips = [band[:, :-1] for band in bands]
    scale = 1.0
    if is_fp8:
        scale = max(1e-30, *(strip.abs().max().item() for strip in strips)) / _FP8_LARGEST
        strips = [_rounded_to_fp8(strip / scale) for strip in strips]
    offsets = [band[:, -1] / math.sqrt(rows) for band in (*bands, last)]
    return _Part(strips, scale / math.sqrt(rows), offsets)


@functools.cache
def _rotation(size: int) -> Tensor:
    noise = torch.randn(size, size, dtype=torch.float64, generator=torch.Generator().manual_seed(size))
    return torch.linalg.qr(noise).Q.float()


def _rounded_to_fp8(exact: Tensor) -> Tensor:
    """Of a few roundings of each column, the one that keeps its length best. That is all a large channel sees."""
    wanted = exact.norm(dim=0)
    best = exact
    least = torch.full_like(wanted, math.inf)
    gain = torch.ones_like(wanted)
    for _ in range(4):
        rounded = (exact * gain).to(FP8).float()
        ratio = (wanted / rounded.norm(dim=0)).nan_to_num(1.0, 1.0)
        miss = (ratio - 1).abs()
        best = torch.where(miss < least, rounded, best)
        least = torch.minimum(miss, least)
        gain = (gain * ratio).clamp(0.9, 1.1)
    return best


class QkFactor(nn.Module):
    """One layer's, and the same on every rank, so ranks that share a KV head cache the same k. It starts empty.

    `dtype` is that of the layer's input. With `fp8` the factor is FP8 too, for a Gaudi layer that rounds its input so.
    """

    scale: Tensor
    offset: Tensor | None

    def __init__(
        self, norm: QkNorm, width: int, dtype: torch.dtype, *, fp8: bool = False, has_bias: bool = False
    ) -> None:
        super().__init__()
        self.width = width
        self.dtype = dtype
        self.is_fp8 = fp8
        stored = FP8 if fp8 else dtype
        q_shapes = strip_shapes(norm.q_heads * norm.head_dim, width)
        k_shapes = strip_shapes(norm.kv_heads * norm.head_dim, width)
        # The host pays for each product and each tensor. So k's strips come first, in reverse, and its widest one
        # shares a tensor with q's widest.
        shapes = [*k_shapes[:0:-1], (k_shapes[0][0] + q_shapes[0][0], width), *q_shapes[1:]]
        rows = sum(height for height, _ in shapes)
        self.columns_of_k = sum(height for height, _ in k_shapes) + int(has_bias)

        # The buffers are not persistent, so that no checkpoint gains or misses them.
        self.names = tuple(f"strip{index}" for index in range(len(shapes)))
        for name, shape in zip(self.names, shapes, strict=True):
            self.register_buffer(name, torch.zeros(shape, dtype=stored), persistent=False)
        self.register_buffer("scale", torch.ones(rows, dtype=torch.float32), persistent=False)
        offset = torch.zeros(rows + 2, dtype=torch.float32) if has_bias else None
        self.register_buffer("offset", offset, persistent=False)

        # For the root mean square. The factor's own rounding averages out over a strip's rows.
        fewest_rows = min(q_shapes[0][0], k_shapes[0][0])
        self.tolerance = max(2e-5, torch.finfo(dtype).eps + 1.5 * torch.finfo(stored).eps / math.sqrt(fewest_rows))

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers())

    def forward(self, values: Tensor, scale: Tensor | float | None = None) -> tuple[Tensor, Tensor]:
        """The mean squares of q and of k, for `QkNorm.from_factor`."""
        values, scale = _without_constant_scale(values, scale)
        # Our scale stays out of the product, whose scales Neural Compressor may expect on the host.
        y = torch.cat([self._product(values, getattr(self, name)) for name in self.names], dim=-1).float() * self.scale
        if scale is not None:
            y = y * scale
        if self.offset is not None:
            y = functional.pad(y, (1, 1)) + self.offset
        squares = y.pow(2)
        of_k = squares[..., : self.columns_of_k]
        of_q = squares[..., self.columns_of_k :]
        return of_q.sum(dim=-1, keepdim=True), of_k.sum(dim=-1, keepdim=True)

    def _product(self, values: Tensor, strip: Tensor) -> Tensor:
        x = values[..., values.shape[-1] - strip.shape[1] :]
        if self.is_fp8:
            return torch.ops.hpu.fp8_gemm_v2(x, False, strip, True, None, torch.float32, None, None, None, False)
        return functional.linear(x.to(strip.dtype), strip)

    def contents(self, q_weight: Tensor, k_weight: Tensor) -> Tensor:
        """What the buffers must hold, end to end and in fp32. The last column of each weight is the bias."""
        q = _part_of(q_weight, self.is_fp8)
        k = _part_of(k_weight, self.is_fp8)
        pieces = [*reversed(k.strips), *q.strips]
        for part in (k, q):
            pieces.append(torch.full((sum(map(len, part.strips)),), part.scale, dtype=torch.float32))
        if self.offset is not None:
            pieces += [*reversed(k.offsets), *q.offsets]
        return torch.cat([piece.flatten() for piece in pieces])


@torch.inference_mode()
def fill(factors: Sequence[QkFactor], projections: Sequence[Projection], norm: QkNorm, comm: Peers) -> str | None:
    """Makes the factors and checks them. Call it on all ranks: all return None, or all the same reason not to use them.

    It writes in place, so captured graphs and compiled code see the new values when it is called again.
    """
    first = factors[0]
    device = first.scale.device
    # The last row reads the bias.
    unit_inputs = functional.pad(torch.eye(first.width, dtype=first.dtype), (0, 0, 0, 1), value=FAINT).to(device)
    with ThreadPoolExecutor(AT_ONCE) as pool:
        for start in range(0, len(factors), AT_ONCE * comm.size):
            layers = range(start, min(start + AT_ONCE * comm.size, len(factors)))
            own = {}
            for layer in layers:
                gathered = comm.all_gather(_probe(projections[layer], unit_inputs, norm).to(device), dim=0)
                if layer % comm.size == comm.rank:
                    own[layer] = pool.submit(_factorise, factors[layer], gathered.cpu(), norm)
                bridge.synchronize()
            for layer in layers:
                _share(factors[layer], own.pop(layer).result() if layer in own else None, comm)
    return _disagreement(factors, projections, norm, comm)


def _probe(projection: Projection, unit_inputs: Tensor, norm: QkNorm) -> Tensor:
    """For each channel of the input, and last for the bias, this rank's weights of q and k."""
    # Large, so that the bias takes none of the output's digits, but within the range of a fixed input scale.
    height = torch.full((1, unit_inputs.shape[1]), 1024, dtype=unit_inputs.dtype)
    if (scale := projection.rounded(height.to(unit_inputs.device))[1]) is not None:
        height.fill_(128 * torch.as_tensor(scale).cpu().max().item())
    row = height.to(unit_inputs.device)
    outputs = projection.apply(unit_inputs * row).cpu()[:, : sum(norm.own_widths)].float()
    # The layer multiplied by what it rounded that height to.
    columns = (outputs[:-1] - outputs[-1]) / on_host(_without_constant_scale(*projection.rounded(row))).view(-1, 1)
    return torch.cat([columns, outputs[-1:]]).to(unit_inputs.dtype)


def _factorise(factor: QkFactor, gathered: Tensor, norm: QkNorm) -> Tensor:
    q, k = gathered.view(norm.size, factor.width + 1, -1).transpose(0, 1).split(norm.own_widths, dim=2)
    k = k[:, :: max(1, norm.size // norm.kv_heads)]  # Each KV head once.
    return factor.contents(q.flatten(1).float().T, k.flatten(1).float().T)


def _share(factor: QkFactor, contents: Tensor | None, comm: Peers) -> None:
    """One rank has the contents. The others add zeros to them."""
    buffers = list(factor.buffers())
    sizes = [buffer.numel() for buffer in buffers]
    if contents is None:
        summand = torch.zeros(sum(sizes), dtype=torch.float32, device=factor.scale.device)
    else:
        summand = contents.to(factor.scale.device)
    for buffer, values in zip(buffers, comm.all_reduce(summand).cpu().split(sizes), strict=True):
        buffer.copy_(values.view(buffer.shape).to(buffer.dtype))
    bridge.synchronize()


def _disagreement(
    factors: Sequence[QkFactor], projections: Sequence[Projection], norm: QkNorm, comm: Peers
) -> str | None:
    """Compares with the layers and an all-reduce. Large channels reveal an input rounding that the factor misses."""
    first = factors[0]
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(64, first.width, dtype=torch.float32, generator=generator)
    large = (1 + torch.rand(48, 3, dtype=torch.float32, generator=generator)) * 2 * first.width**0.5
    x[16:].scatter_(1, torch.randint(first.width, large.shape, generator=generator), large)
    x = x.to(first.dtype).to(first.scale.device)

    own = []
    found = []
    for factor, projection in zip(factors, projections, strict=True):
        q_and_k = projection.apply(x).cpu()[:, : sum(norm.own_widths)].float().split(norm.own_widths, dim=1)
        own.append(torch.stack([part.pow(2).mean(dim=1) for part in q_and_k], dim=1))
        found.append(torch.cat(factor(*projection.rounded(x)), dim=1).cpu())
    expected = comm.all_reduce(torch.stack(own).to(x.device)).cpu() / comm.size
    errors = (((torch.stack(found) + norm.eps) / (expected + norm.eps)).sqrt() - 1).abs().amax(dim=(1, 2))
    # The worst of any rank, so that all decide alike.
    errors = comm.all_gather(errors.to(x.device), dim=0).cpu().view(comm.size, -1).amax(dim=0)
    for layer, (factor, error) in enumerate(zip(factors, errors.tolist(), strict=True)):
        if not error <= factor.tolerance:
            return f"the factor of layer {layer} differs from the layer itself by {error:.2%}"
    return None
