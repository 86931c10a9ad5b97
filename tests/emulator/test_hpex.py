"""The bridge's fused kernels against torch's own layers."""

import sys

import pytest
import torch
import torch.nn.functional as F

from tests.emulator.support import Cases

cases = Cases()
FP8 = torch.float8_e4m3fn


def up(*tensors):
    return [tensor.to("hpu") for tensor in tensors]


def close(result, expected, **tolerances):
    torch.testing.assert_close(result.cpu(), expected, **tolerances)


def quantized(tensor):
    """Each row in FP8, and its scale."""
    scale = tensor.abs().amax(-1, keepdim=True) / torch.finfo(FP8).max
    return (tensor / scale).to(FP8), scale


@cases.add
def four_bit_weights():
    """The lowest bits come first, and the highest make the word negative."""
    import tools.emulated_runner.emulated_quantizers  # noqa: F401

    packed = torch.tensor([[0x76543210], [0xFEDCBA98 - 2**32]] * 2, dtype=torch.int32)
    zeros, scales = torch.tensor([[0x11111111], [0x22222222]], dtype=torch.int32), torch.rand(2, 8)
    values = torch.arange(16.0).view(2, 8).repeat(2, 1)
    for groups, given in (([0, 0, 1, 1], None), ([1, 0, 0, 1], torch.tensor([1, 0, 0, 1], device="hpu"))):
        result = torch.ops.hpu.convert_from_uint4(*up(packed, scales, zeros), torch.float32, given)
        close(result, (values - 1 - torch.tensor(groups)[:, None]) * scales[groups])


@cases.add
def rms_norm():
    from habana_frameworks.torch.hpex.normalization import FusedRMSNorm

    x, weight = torch.randn(2, 3, 8), torch.randn(8)
    close(FusedRMSNorm.apply(*up(x, weight), 1e-6), F.rms_norm(x, [8], weight, 1e-6))


@cases.each({"causal": (True,), "masked": (False,)})
def attention_with_grouped_heads(is_causal):
    from habana_frameworks.torch.hpex.kernels import FusedSDPA

    inputs = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8)
    mask = None if is_causal else torch.randn(2, 1, 5, 5)
    expected = F.scaled_dot_product_attention(*inputs, mask, is_causal=is_causal, enable_gqa=True)
    close(FusedSDPA.apply(*up(*inputs), None if is_causal else mask.to("hpu"), 0.0, is_causal), expected)


@cases.add
def rotary_embeddings_multiply_complex_numbers():
    from habana_frameworks.torch.hpex import kernels

    x, turns = torch.randn(3, 1, 2, 6), torch.polar(torch.ones(3, 1, 1, 3), torch.randn(3, 1, 1, 3))
    halves = torch.complex(*x.chunk(2, -1)) * turns
    tables = (part.repeat(1, 1, 1, 2) for part in (turns.real, turns.imag))
    close(kernels.apply_rotary_pos_emb(*up(x, *tables)), torch.cat([halves.real, halves.imag], -1))


@cases.add
def fp8_casts_saturate_and_products_are_scaled():
    narrow, highest = torch.ops.hpu.cast_to_fp8_v2(
        *up(torch.tensor([1.0, -300.0]), torch.tensor(2.0)), False, True, FP8
    )
    assert (narrow.float().tolist(), highest.item()) == ([2, -448], 300)

    (x, x_scale), (weight, weight_scale) = quantized(torch.randn(3, 8)), quantized(torch.randn(5, 8))
    scales = up(x_scale, weight_scale.flatten())
    product = torch.ops.hpu.fp8_gemm_v2(x.to("hpu"), False, weight.to("hpu"), True, None, torch.float32, *scales)
    close(product, F.linear(x.float() * x_scale, weight.float() * weight_scale))


def mixed(hidden, routes, shares, gate_up, down):
    """Experts 2 and 3 are local."""
    expected = torch.zeros_like(hidden)
    for token, slot in (routes >= 2).nonzero().tolist():
        gate, rest = (gate_up[routes[token, slot] - 2] @ hidden[token]).chunk(2)
        expected[token] += shares[token, slot] * (down[routes[token, slot] - 2] @ (F.silu(gate) * rest))
    return expected


def experts():
    torch.manual_seed(0)
    routes = torch.tensor([[2, 0], [3, 2], [1, 0]])
    return torch.randn(3, 4), routes, torch.rand(3, 2), torch.randn(2, 10, 4), torch.randn(2, 4, 5)


@cases.add
def mixture_of_experts_adds_the_local_experts():
    inputs = experts()
    *routing, gate_up, down = up(*inputs)
    close(torch.ops.hpu.mixture_of_experts(*routing, list(gate_up), list(down), True, "silu", 2, 3), mixed(*inputs))


@cases.add
def fp8_experts_round_between_their_projections():
    hidden, routes, shares, *weights = experts()
    (hidden, scale), *weights = map(quantized, (hidden, *weights))
    expected = mixed(hidden.float() * scale, routes, shares, *(weight.float() * by for weight, by in weights))
    matrices, scales = ([list(tensor.to("hpu")) for tensor in column] for column in zip(*weights, strict=True))
    arguments = (*up(hidden, routes, shares), *matrices, scale.to("hpu"), *scales, True, "silu", 2, 3)
    error = (torch.ops.hpu.mixture_of_experts(*arguments).cpu() - expected).norm() / expected.norm()
    assert 1e-4 < error < 2**-4  # FP8 has three bits of mantissa.


@pytest.mark.parametrize("name", cases)
def test_on_ranks(name):
    cases.check(sys.modules[__name__], name)
