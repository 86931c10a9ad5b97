"""The maths of the kernels, with no shape that depends on a value, so that it can be compiled and captured."""

import torch
from torch.nn.functional import silu


def route(scores, count, bias=0):
    chosen = (scores + bias).topk(count).indices
    weights = scores.gather(1, chosen)
    return weights / weights.sum(-1, keepdim=True), chosen


def experts(x, gate_up_weights, down_weights, shares, chosen):
    total = 0
    for expert in range(down_weights.shape[0]):
        gate, up = (x @ gate_up_weights[expert].T).chunk(2, dim=-1)
        share = (shares * (chosen == expert)).sum(-1, keepdim=True).to(x.dtype)
        total = total + share * ((silu(gate) * up) @ down_weights[expert].T)
    return total.view(x.shape)  # A view, as the Gaudi's fused op returns.


class CausalAttention(torch.nn.Module):
    """Over whole sequences, with no cache: one for [tokens, channels], or a batch for [batch, tokens, channels]."""

    def __init__(self, head_dim):
        super().__init__()
        self.head_dim = head_dim

    def forward(self, q, k, v):
        shape = q.shape
        q, k, v = (x.unflatten(-1, (-1, self.head_dim)).transpose(-2, -3) for x in (q, k, v))
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], dim=-3) for x in (k, v))
        index = torch.arange(q.shape[-2], device=q.device)
        scores = (q @ k.mT * self.head_dim**-0.5).masked_fill(index[:, None] < index, -torch.inf)
        return (scores.softmax(-1) @ v).transpose(-2, -3).reshape(shape)
