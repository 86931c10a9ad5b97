"""The factor against the unsharded norm in fp64, and against the error of the fused one."""

import pytest
import torch
from torch.nn.functional import linear, rms_norm

from hpu_tp.models import qk_factor
from hpu_tp.models.qk_factor import FP8, Projection, QkFactor, fill
from hpu_tp.models.qk_norm import QkNorm
from tests.models.threads import on_threads

REAL = {"q_heads": 48, "kv_heads": 8, "head_dim": 128}


def make_norm(comm, q_heads=8, kv_heads=2, head_dim=8):
    heads = {"q_heads": q_heads, "kv_heads": kv_heads, "head_dim": head_dim}
    return QkNorm(strategy="replicated", rank=comm.rank, size=comm.size, **heads)


def own_rows(norm, stacked):
    """Of something with a row for each channel of q and then of k."""
    q, k = stacked.split([norm.q_heads * norm.head_dim, norm.kv_heads * norm.head_dim])
    return torch.cat([q[norm.q_channels], k[norm.k_channels]])


def projection_of(norm, weight, bias=None):
    weight, bias = own_rows(norm, weight), None if bias is None else own_rows(norm, bias)
    return Projection(lambda x: linear(x, weight, bias))


def normalised(norm, projection, x, factor=None, comm=None):
    q, k = projection.apply(x).split(norm.own_widths, dim=-1)
    ones = [torch.ones(width) for width in norm.own_widths]
    if factor is None:
        return torch.cat(norm.from_shards(q, k, *ones, comm.all_reduce), dim=-1)
    return torch.cat(norm.from_factor(q, k, *ones, factor(*projection.rounded(x))), dim=-1)


def unsharded(norm, weight, bias, x):
    y = linear(x.double(), weight.double(), None if bias is None else bias.double())
    parts = y.split([norm.q_heads * norm.head_dim, norm.kv_heads * norm.head_dim], dim=-1)
    return own_rows(norm, torch.cat([rms_norm(part, part.shape[-1:], eps=1e-6) for part in parts], dim=-1).T).T


def weights(kind, rows, width):
    weight = torch.randn(rows, width) * (torch.rand(rows, 1) + 0.25) / width**0.5
    if kind == "low rank":
        return weight[:, :3] @ torch.randn(3, width)
    if kind == "decaying":  # As trained weights are: a few directions carry most of the output.
        return (weight / torch.arange(1, width + 1) ** 0.7) @ torch.randn(width, width)
    if kind == "dead channels":
        weight[:, ::2] = 0
    return weight * (kind != "zero")


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("kind", ["dense", "low rank", "dead channels", "zero"])
# q's 64 rows are twice the first width, between the second's triangle and square, and under the third's triangle.
@pytest.mark.parametrize(("size", "width"), [(2, 30), (8, 30), (4, 77), (2, 128)])
def test_it_gives_the_unsharded_norm_in_fp32(size, width, kind, biased):
    torch.manual_seed(0)
    layers = [(weights(kind, 80, width), torch.randn(80) * 3 if biased else None) for _ in range(3)]
    x = torch.randn(2, 5, width).flatten(0, 1)

    def on_rank(comm):
        norm = make_norm(comm)
        projections = [projection_of(norm, *layer) for layer in layers]
        factors = [QkFactor(norm, width, torch.float32, has_bias=biased) for _ in layers]
        assert fill(factors, projections, norm, comm) is None
        found = [
            normalised(norm, projection, x, factor) for projection, factor in zip(projections, factors, strict=True)
        ]
        return found, [unsharded(norm, *layer, x).float() for layer in layers]

    ranks = on_threads(on_rank, size)
    for found, expected in ranks:
        torch.testing.assert_close(found, expected, rtol=0, atol=2e-5)
    for found, _ in ranks[1 : size // 2]:  # These share the first KV head.
        assert torch.equal(found[-1][:, -8:], ranks[0][0][-1][:, -8:])


def per_token(x):
    scale = (x.abs().amax(dim=-1, keepdim=True) + 1e-8) / 448
    return (x.float() * (1 / scale).float()).clamp(-448, 448).to(FP8), scale.float()


def fixed_scale(x):
    """Not a power of two, and the largest inputs exceed its range."""
    return (x.float() / 0.83).clamp(-448, 448).to(FP8), 0.83


def fp8_projection(norm, weight, rounded):
    weight = own_rows(norm, weight)
    return Projection(lambda x: linear(qk_factor.on_host(rounded(x)), weight).to(x.dtype), rounded)


@pytest.fixture
def fp8_gemm(monkeypatch):
    def gemm(a, _, b, __, ___, dtype, *rest):
        return linear(a.float(), b.float()).to(dtype)

    monkeypatch.setattr(torch.ops.hpu, "fp8_gemm_v2", gemm, raising=False)


@pytest.mark.parametrize("kind", ["dense", "decaying", "low rank"])
@pytest.mark.parametrize("rounded", [None, per_token, fixed_scale])
def test_in_bf16_and_fp8_it_errs_no_more_than_the_fused_norm(fp8_gemm, rounded, kind):
    """The reference has the very weights and inputs of the layer, so that no common error hides a difference."""
    torch.manual_seed(0)
    width, heads = 1024, {"q_heads": 12, "kv_heads": 4, "head_dim": 128}
    weight = weights(kind, 2048, width).bfloat16()
    if rounded:
        weight = qk_factor.on_host(per_token(weight))
    inputs = torch.randn(4, 128, width)
    for x, large in zip(inputs, (0, 1, 2, 5), strict=True):
        x.scatter_(1, torch.randint(width, (128, large)), 300 * (torch.rand(128, large) + 0.5))
    inputs = inputs.bfloat16()

    def on_rank(comm):
        norm = make_norm(comm, **heads)
        projection = fp8_projection(norm, weight, rounded) if rounded else projection_of(norm, weight)
        factor = QkFactor(norm, width, torch.bfloat16, fp8=bool(rounded))
        assert fill([factor], [projection], norm, comm) is None
        ratios = []
        for x in inputs:
            exact = unsharded(norm, weight, None, x)
            ours, fused = (normalised(norm, projection, x, way, comm) - exact for way in (factor, None))
            parts = zip(ours.split(norm.own_widths, dim=1), fused.split(norm.own_widths, dim=1), strict=True)
            ratios += [(one.norm() / other.norm()).item() for one, other in parts]
        return max(ratios)

    assert max(on_threads(on_rank, 2)) <= 1.1


@pytest.mark.parametrize("rounded", [per_token, fixed_scale])
def test_a_layer_that_quantizes_its_input_is_read_exactly(rounded):
    torch.manual_seed(0)
    weight, x = weights("dense", 80, 30), torch.randn(9, 30)

    def on_rank(comm):
        norm = make_norm(comm)
        projection, factor = fp8_projection(norm, weight, rounded), QkFactor(norm, 30, torch.float32)
        assert fill([factor], [projection], norm, comm) is None
        return normalised(norm, projection, x, factor), unsharded(norm, weight, None, qk_factor.on_host(rounded(x)))

    for found, expected in on_threads(on_rank, 2):
        torch.testing.assert_close(found, expected.float(), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda apply: lambda x: apply(x).clamp(-3, 3),
        lambda apply: lambda x: apply(x) + 1,
        lambda apply: lambda x: apply(x) * torch.nan,
        lambda apply: lambda x: apply(qk_factor.on_host(per_token(x)).bfloat16()),
    ],
    ids=["not linear", "an undeclared bias", "NaN", "an undeclared rounding"],
)
def test_one_odd_layer_on_one_rank_makes_all_ranks_refuse(spoil):
    torch.manual_seed(0)
    weight = weights("dense", 640, 256).bfloat16()

    def on_rank(comm):
        norm = make_norm(comm, head_dim=64)
        good = projection_of(norm, weight)
        projections = [good, Projection(spoil(good.apply)) if comm.rank else good, good]
        return fill([QkFactor(norm, 256, torch.bfloat16) for _ in projections], projections, norm, comm)

    first, second = on_threads(on_rank, 2)
    assert first == second
    assert first.startswith("the factor of layer 1 differs from the layer itself by")


def test_the_ranks_share_the_work_and_filling_again_writes_in_place(monkeypatch):
    torch.manual_seed(0)
    old, new, x = weights("dense", 80, 30), weights("dense", 80, 30), torch.randn(3, 30)
    factorise, worked = qk_factor._factorise, []
    monkeypatch.setattr(qk_factor, "_factorise", lambda *args: worked.append(args[2].rank) or factorise(*args))

    def on_rank(comm):
        norm = make_norm(comm)
        factors, addresses = [QkFactor(norm, 30, torch.float32) for _ in range(6)], []
        for weight in (old, new):
            fill(factors, [projection_of(norm, weight)] * 6, norm, comm)
            addresses.append([buffer.data_ptr() for factor in factors for buffer in factor.buffers()])
        assert addresses[0] == addresses[1]
        assert not factors[0].state_dict()
        return normalised(norm, projection_of(norm, new), x, factors[5]), unsharded(norm, new, None, x).float()

    random_state = torch.get_rng_state()
    for found, expected in on_threads(on_rank, 4):
        torch.testing.assert_close(found, expected)
    assert [worked.count(rank) for rank in range(4)] == [4, 4, 2, 2]
    assert torch.equal(random_state, torch.get_rng_state())


@pytest.mark.parametrize(("fp8", "gibibytes"), [(False, 1.05), (True, 0.52)])
def test_the_memory_of_the_real_model(fp8, gibibytes):
    with torch.device("meta"):
        factor = QkFactor(QkNorm(strategy="adaptive", rank=0, size=8, **REAL), 3072, torch.bfloat16, fp8=fp8)
    assert round(62 * factor.nbytes / 2**30, 2) == gibibytes
