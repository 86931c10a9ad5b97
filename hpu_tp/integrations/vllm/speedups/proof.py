"""Runs a replacement beside the runner's own method on its first calls of each kind, and drops it if they differ."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from hpu_tp.integrations.vllm.hook_points import surround
from hpu_tp.integrations.vllm.parts import Part

_CALLS_OF_EACH_KIND = 2


class Proof:
    def __init__(self, part: Part) -> None:
        self._part = part
        self._passed: collections.Counter[Hashable] = collections.Counter()
        self._warming_up = False
        # A warm-up may only compile, so that no value on the device means anything.
        surround(part.runner, "warmup_model", self._toggle_warm_up, self._toggle_warm_up)

    def _toggle_warm_up(self) -> None:
        self._warming_up = not self._warming_up

    def run(self, kind: Hashable, stock: Callable[[], Any], ours: Callable[[], Any]) -> Any:
        """Both must be safe to run twice. Until ours is proved for this kind of call, the result is the runner's."""
        if self._part.why_off or self._warming_up:
            return stock()
        if self._passed[kind] >= _CALLS_OF_EACH_KIND:
            return ours()
        # Data-parallel ranks exchange their padding. Each proves at its own time, so ours only hears the answers.
        runner = self._part.runner
        exchanges = []
        exchange = runner.get_dp_padding

        def note(size: int) -> int:
            exchanges.append((size, exchange(size)))
            return exchanges[-1][1]

        def repeat(size: int) -> int:
            asked, answer = exchanges.pop(0)
            if asked != size:
                raise ValueError(f"it pads {size}, and the runner {asked}")
            return answer

        with _exchanging_by(runner, note):
            expected = stock()
        try:
            with _exchanging_by(runner, repeat):
                difference = _difference(expected, ours(), "its result")
        except Exception as error:
            difference = f"it fails on this runner ({error!r})"
        if exchanges and not difference:
            difference = "the runner exchanges more with other ranks"
        if difference:
            self._part.step_aside(difference)
        else:
            self._passed[kind] += 1
        return expected


@contextmanager
def _exchanging_by(runner: Any, exchange: Callable[[int], int]) -> Iterator[None]:
    before = runner.get_dp_padding
    runner.get_dp_padding = exchange
    try:
        yield
    finally:
        runner.get_dp_padding = before


def _difference(expected: Any, found: Any, name: str) -> str | None:
    if type(expected) is not type(found):
        same = False
    elif dataclasses.is_dataclass(expected):
        differences = (_difference(value, getattr(found, key), f"its {key}") for key, value in vars(expected).items())
        return next(filter(None, differences), None)
    elif torch.is_tensor(expected):
        same = _form(expected) == _form(found) and torch.equal(expected.cpu(), found.cpu())
    else:
        same = expected == found
    return None if same else f"{name} is not the runner's"


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride()
