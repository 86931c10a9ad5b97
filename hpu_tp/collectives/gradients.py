"""Collectives run apart from autograd, and a backward pass that reaches one fails.

No gradient is right for every caller. That of an all-reduce is the identity if each rank holds the whole loss, and
another all-reduce if each holds a part.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hpu_tp.errors import HpuTpError


def run_detached(collective: Callable[..., Tensor], x: Tensor, **options: Any) -> Tensor:
    if not x.requires_grad:
        return collective(x, **options)
    return _refusing(collective(x.detach(), **options), x)


def run_all_detached(
    collective: Callable[..., list[Tensor]], tensors: Sequence[Tensor], **options: Any
) -> list[Tensor]:
    results = collective([x.detach() if x.requires_grad else x for x in tensors], **options)
    return [_refusing(result, x) for result, x in zip(results, tensors, strict=True)]


def stored(x: Tensor, result: Tensor) -> Tensor:
    """`x`, holding `result`. A parameter only gets new values, as it does from an optimizer."""
    if result is not x:
        is_parameter = x.requires_grad and (x if x._base is None else x._base).is_leaf
        if is_parameter:
            x.detach().copy_(result.detach())
        else:
            x.copy_(result)
    return x


def _refusing(result: Tensor, x: Tensor) -> Tensor:
    return _Refusal.apply(result, x) if x.requires_grad and torch.is_grad_enabled() else result


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, x: Tensor) -> Tensor:
        ctx.shape = x.shape
        # torch would make a view of the input itself, and forbid changing that. Dynamo refuses any alias.
        return result.clone() if torch.compiler.is_compiling() else result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, _refuse(gradient, ctx.shape)


# An op, so that torch.compile can trace the backward pass, and it fails only if it runs.
@torch.library.custom_op("hpu_tp::refuse_gradient", mutates_args=())
def _refuse(gradient: Tensor, shape: Sequence[int]) -> Tensor:
    raise HpuTpError(
        "a backward pass has reached a collective of hpu_tp, which has no gradient: pass it x.detach() if none should "
        "flow, or call it inside a torch.autograd.Function that defines one"
    )


_refuse.register_fake(lambda gradient, shape: gradient.new_empty(shape))
