import subprocess
import sys

import pytest
import torch
from torch.nn.functional import rms_norm

from hpu_tp.errors import InputError
from hpu_tp.models.qk_norm import STRATEGIES, QkNorm
from tests.models.threads import on_threads

Q_HEADS, KV_HEADS, HEAD_DIM = 8, 2, 4


def make(strategy, rank=0, size=2, **fields):
    shape = {"q_heads": Q_HEADS, "kv_heads": KV_HEADS, "head_dim": HEAD_DIM}
    return QkNorm(strategy=strategy, rank=rank, size=size, **{**shape, **fields})


def apply(norm, q, k, q_weight, k_weight, all_reduce):
    weights = q_weight[norm.q_channels], k_weight[norm.k_channels]
    if norm.replicates(q):
        return norm.from_full(q, k, *weights)
    return norm.from_shards(q[..., norm.q_channels], k[..., norm.k_channels], *weights, all_reduce)


def inputs(*tokens):
    torch.manual_seed(0)
    q, k = (torch.randn(*tokens, n * HEAD_DIM) * torch.arange(1, n * HEAD_DIM + 1) for n in (Q_HEADS, KV_HEADS))
    return q, k, torch.rand(Q_HEADS * HEAD_DIM), torch.rand(KV_HEADS * HEAD_DIM)


@pytest.mark.parametrize("size", [1, 2, 4, 8])
@pytest.mark.parametrize("tokens", [(6,), (7,), (2, 3), (2, 4)])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_rank_gets_its_heads_of_the_unsharded_norm(strategy, tokens, size):
    q, k, q_weight, k_weight = inputs(*tokens)

    def on_rank(comm):
        norm = make(strategy, comm.rank, size, max_replicated_tokens=6)
        return apply(norm, q, k, q_weight, k_weight, comm.all_reduce), comm.collectives

    results = on_threads(on_rank, size)
    q_shards = rms_norm(q, q_weight.shape, q_weight, 1e-6).chunk(size, dim=-1)
    k_shards = rms_norm(k, k_weight.shape, k_weight, 1e-6).chunk(min(size, KV_HEADS), dim=-1)
    for rank, (result, _) in enumerate(results):
        torch.testing.assert_close(result, (q_shards[rank], k_shards[rank // max(1, size // KV_HEADS)]))
    reductions = {"split": 2, "fused": 1, "replicated": 0, "adaptive": int(tokens in ((7,), (2, 4)))}
    assert results[0][1] == (reductions[strategy] if size > 1 else 0)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_dynamo_traces_it_whole(strategy):
    arguments = (make(strategy, rank=3, size=4), *inputs(2, 3), lambda x: x * 4)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(apply, fullgraph=True, backend="eager")(*arguments), apply(*arguments))


@pytest.mark.parametrize("size", [0, -2, 3, 5, 12, 96])
def test_a_size_that_does_not_fit_is_told_which_do(size):
    with pytest.raises(InputError, match=r"use one of 1, 2, 4, 8, 16, 24, 48$"):
        make("fused", size=size, q_heads=48, kv_heads=8)


def test_an_unknown_strategy_is_refused():
    with pytest.raises(InputError, match="split, fused, replicated, adaptive"):
        make("merged")


def test_importing_it_loads_no_checkpoint_library():
    code = "import sys, hpu_tp.models.qk_norm; sys.exit('safetensors' in sys.modules or 'transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0
