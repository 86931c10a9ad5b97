"""transformers' logits for a sequence, with each way in which rounding may have settled a tie between experts."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

TIE = 2e-6
"""A router's scores lie between 0 and 1, and differ by up to this much between two right computations in fp32."""


def possible_logits(model: Any, tokens: list[int]) -> Iterator[Tensor]:
    """First transformers' own. Then, for each tie, those with that one tie settled the other way."""
    ties: list[tuple[Any, int, int]] = []

    def note_ties(router: Any, args: tuple[Tensor, Tensor], result: tuple[Tensor, ...]) -> None:
        scores, experts = (result[0].sigmoid() + args[1]).topk(router.top_k + 1)
        for position in (scores[:, -2] - scores[:, -1] < TIE).nonzero().flatten().tolist():
            ties.append((router, position, int(experts[position, -1])))

    def favour(position: int, expert: int, router: Any, args: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        bias = args[1].repeat(len(tokens), 1)
        bias[position, expert] += 2 * TIE
        return args[0], bias

    with contextlib.ExitStack() as hooks:
        for layer in model.model.layers:
            hooks.enter_context(layer.mlp.gate.register_forward_hook(note_ties))
        logits = model(torch.tensor([tokens])).logits[0]
    yield logits
    for router, position, expert in ties:
        with router.register_forward_pre_hook(functools.partial(favour, position, expert)):
            logits = model(torch.tensor([tokens])).logits[0]
        yield logits
