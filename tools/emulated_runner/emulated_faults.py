"""Faults that no rule predicts, for testing the tools that must find them on a device.

    HPU_EMULATOR_FAULTS="wrong=17,40 hang=3 flaky=63 period=125"

All-reduces are numbered from 1 as they are issued, starting again after `period`. A faulty one misbehaves only when
it shares its launch with the compute before it, so a break cures it. `flaky` is `wrong` in one execution of five,
and `seed=N` makes those draws repeatable. A wrong sum has `error`, by default 1, added to its first element.

    HPU_EMULATOR_FAULTS="slow_experts=stacked wrong_experts=listed"

A compiled call of the experts is slow, or on the last rank wrong, if its weights have that form: `listed` if the graph
was given each, and `stacked` if it cut them from one tensor.

Importing this module makes the emulator obey the variable.
"""

import dataclasses
import functools
import itertools
import os
import random
import threading
import time
from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist

from hpu_tp.emulator.device import DEVICE
from hpu_tp.emulator.exchanges import Exchange, Finish
from hpu_tp.emulator.launch import GraphLaunch
from hpu_tp.emulator.memory import Operand
from hpu_tp.emulator.nodes import CollectiveNode, ComputeNode, Kernel
from hpu_tp.errors import InputError

VARIABLE = "HPU_EMULATOR_FAULTS"
FLAKY_CHANCE = 0.2
SLOW_SECONDS = 0.03
_KINDS = ("wrong", "hang", "flaky")
_EXPERT_FAULTS = {f"{kind}_experts={form}" for kind in ("slow", "wrong") for form in ("listed", "stacked")}
_FIRST_WEIGHT = 3  # After the tokens, their experts and their shares.


@dataclasses.dataclass(frozen=True)
class _FaultyExchange(Exchange):
    fault: str = ""
    error: float = 1
    draws: random.Random = dataclasses.field(default_factory=random.Random)

    def start(self, source: torch.Tensor, target: torch.Tensor) -> Finish:
        if self.fault == "hang":
            threading.Event().wait()
        if source.numel() and (self.fault == "wrong" or self.draws.random() < FLAKY_CHANCE):
            source[(0,) * source.dim()] += self.error
        return super().start(source, target)


class _Faults:
    def __init__(self, text: str) -> None:
        self._expert_faults = _EXPERT_FAULTS.intersection(text.split())
        try:
            words = dict(word.split("=") for word in text.split() if word not in _EXPERT_FAULTS)
            self._error = float(words.pop("error", 1))
            options = {name: [int(number) for number in numbers.split(",")] for name, numbers in words.items()}
        except ValueError:
            options = {"unreadable": []}
        if not (options or self._expert_faults) or options.keys() - {*_KINDS, "period", "seed"}:
            raise InputError(
                f"{VARIABLE}={text!r} is not valid: write it like 'wrong=17,40 hang=3 flaky=63 period=125'"
            )
        self._kinds = {number: kind for kind in _KINDS for number in options.get(kind, ())}
        period = options.get("period", [0])[0]
        self._numbers = itertools.cycle(range(1, period + 1)) if period > 0 else itertools.count(1)
        self._draws = random.Random(options["seed"][0] if "seed" in options else None)

    def inject(self, recipe: Sequence[ComputeNode], collectives: Sequence[CollectiveNode]) -> None:
        for collective in collectives:
            exchange = collective.exchange
            if exchange.kind == "all_reduce" and (kind := self._kinds.get(next(self._numbers))):
                on_last_rank = exchange.transport.rank == exchange.transport.size - 1
                if on_last_rank and recipe and not _only_copies_a_view(recipe):
                    fields = {field.name: getattr(exchange, field.name) for field in dataclasses.fields(exchange)}
                    collective.exchange = _FaultyExchange(**fields, fault=kind, error=self._error, draws=self._draws)

    def inject_in_experts(self, recipe: Sequence[ComputeNode], given: Collection[Operand]) -> None:
        """For a launch of a compiled graph that was `given` these inputs."""
        for node in recipe:
            if "mixture_of_experts" in node.name:
                form = "listed" if node.operands[_FIRST_WEIGHT] in given else "stacked"
                node.kernel = self._spoil_experts(node.kernel, form)

    def _spoil_experts(self, kernel: Kernel, form: str) -> Kernel:
        def spoiled(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
            [result] = kernel(tensors)
            if f"slow_experts={form}" in self._expert_faults:
                time.sleep(SLOW_SECONDS)
            if f"wrong_experts={form}" in self._expert_faults and _on_last_rank():
                result[(0,) * result.dim()] += self._error
            return [result]

        return spoiled


_parsed = functools.cache(_Faults)
_make_launch = GraphLaunch.__init__


def _make_faulty_launch(launch: GraphLaunch, *args: Any) -> None:
    """Its replays keep the faults."""
    _make_launch(launch, *args)
    if text := os.environ.get(VARIABLE, "").strip():
        _parsed(text).inject(launch.recipe, launch.collectives)
        if DEVICE.region_inputs is not None:
            _parsed(text).inject_in_experts(launch.recipe, DEVICE.region_inputs)


def _on_last_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1


def _only_copies_a_view(recipe: Sequence[ComputeNode]) -> bool:
    """The bridge puts that copy beside the collective even after a break."""
    return len(recipe) == 1 and [geometry is not None for _, geometry in recipe[0].operands] == [True]


GraphLaunch.__init__ = _make_faulty_launch  # type: ignore[method-assign, assignment]
