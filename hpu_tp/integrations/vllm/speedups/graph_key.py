"""Walks the KV cache once, where the bridge walks it twice in each step: to key an HPU graph, and to list its inputs.

The graph still gets every KV tensor as an input. Without that it would hold on to a cache that has been replaced.
"""

import functools
import itertools
import weakref
from typing import Any

from torch import Tensor

from hpu_tp import bridge
from hpu_tp.integrations.vllm.hook_points import DeclinedError
from hpu_tp.integrations.vllm.parts import Part


class KvGraphKey(Part):
    name = "graph_key"

    def after_wrapping(self) -> None:
        if bridge.state() not in (bridge.State.LAZY, bridge.State.LAZY_COLLECTIVES):
            raise DeclinedError("only lazy mode has HPU graphs")
        if self.vllm_config.model_config.enforce_eager:
            raise DeclinedError("nothing is captured under enforce_eager")
        adapter = getattr(self.runner, "model", None)
        if not (hasattr(self.runner, "kv_caches") and hasattr(adapter, "clear_cache")):
            raise DeclinedError("it finds no HPU graph that takes the runner's KV cache")
        if not bridge.accept_walked_inputs():
            raise DeclinedError("it does not know how this bridge walks a graph's inputs")
        forward = self.runner.model.forward
        walk = KvWalk()

        @functools.wraps(forward)
        def forward_with_walked_cache(*args: Any, **kwargs: Any) -> Any:
            if "kv_caches" in kwargs:
                kwargs["kv_caches"] = walk(kwargs["kv_caches"])
            return forward(*args, **kwargs)

        self.runner.model.forward = forward_with_walked_cache

    def describe(self) -> str:
        return "HPU graphs are keyed without a walk over the KV cache."


class KvWalk:
    """Remembers the walk over a list of tuples of tensors, for as long as it is given the same tensors."""

    def __init__(self) -> None:
        self._addresses: list[int] | None = None
        self._key = 0
        self._is_tensor: list[bool] = []
        self._references: list[weakref.ref[Tensor]] = []

    def __call__(self, caches: Any) -> Any:
        if type(caches) is not list:
            return caches
        members = _flattened(caches)
        if (addresses := list(map(id, members))) != self._addresses:
            if not all(member is None or isinstance(member, Tensor) for member in members):
                return caches
            self._addresses = addresses
            self._key = bridge.input_hash(caches)
            self._is_tensor = [member is not None for member in members]
            # It must not keep a discarded cache alive, nor mistake a new tensor at the address of an old one.
            self._references = [weakref.ref(member, self._forget) for member in members if member is not None]
        return bridge.WalkedInputs(caches, self._key, tuple(itertools.compress(members, self._is_tensor)))

    def _forget(self, _reference: object) -> None:
        self._addresses = None


def _flattened(members: list[Any]) -> list[Any]:
    """A layer's tuple may hold another, of FP8 scales. Without those, no Python runs for a member."""
    while tuple in (kinds := set(map(type, members))):
        groups = members if len(kinds) == 1 else [each if type(each) is tuple else (each,) for each in members]
        members = list(itertools.chain.from_iterable(groups))
    return members
