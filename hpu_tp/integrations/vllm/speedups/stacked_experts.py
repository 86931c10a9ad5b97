"""Gives a compiled layer its experts' stacked weights, where vllm-gaudi gives it up to four tensors for each expert.

The bridge converts every input of every launch. vllm-gaudi's lists are views of the layer's stacked parameters, so the
graph can take those and cut them apart itself. Only a device can tell whether its compiler then copies the pieces.
"""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpu_tp import bridge
from hpu_tp.integrations.vllm.hook_points import DeclinedError
from hpu_tp.integrations.vllm.parts import Part
from hpu_tp.integrations.vllm.probing import on_each_rank, tensor_parallel_group
from hpu_tp.integrations.vllm.speedups.expert_calls import bits_of, expert_layers, sample_call
from hpu_tp.integrations.vllm.status import mode_in_force

# Each list that the operator may read, and the layer's parameters that it may be cut from.
_WEIGHTS = {
    "_cached_w13_views": ("w13_weight",),
    "_cached_w2_views": ("w2_weight",),
    "_cached_w13_bias_views": ("w13_bias",),
    "_cached_w2_bias_views": ("w2_bias",),
}
_SCALES = {
    "_cached_w13_scale_views": ("w13_weight_scale_inv", "w13_weight_scale"),
    "_cached_w2_scale_views": ("w2_weight_scale_inv", "w2_weight_scale"),
}
_TIMED_CALLS = 20


class _Stack(NamedTuple):
    """The operator's list `name` is the layer's attribute `source`, cut into pieces of `shape`."""

    name: str
    source: str
    shape: tuple[int, ...]


class _Outcome(NamedTuple):
    bits: bytes
    seconds: float


class StackedExperts(Part):
    name = "stacked_experts"

    def after_wrapping(self) -> None:
        is_auto = mode_in_force(self.settings) == "auto"
        form = self.settings.experts or ("trial" if is_auto else "listed")
        self._layers = expert_layers(self.model)
        if bridge.state() is not bridge.State.EAGER:
            raise DeclinedError("a lazy graph takes the stacked tensors already")
        if form == "listed":
            raise DeclinedError("HPU_TP_EXPERTS is listed")
        if (compile_config := getattr(self.runner, "compile_config", None)) is None:
            raise DeclinedError("the runner does not compile the model")
        if not all(_lists_of(layer.moe_op) for layer in self._layers):
            raise DeclinedError("vllm-gaudi keeps no lists for these experts, as when it dequantizes them in each step")
        try:
            outcomes = on_each_rank(lambda: self._try_both(compile_config), tensor_parallel_group())
            if any(stacked.bits != listed.bits for listed, stacked in outcomes):
                raise DeclinedError("a compiled layer's experts gave other bits stacked than listed")
            listed, stacked = min(outcomes, key=lambda both: both[0].seconds - both[1].seconds)  # The least gain.
            self._times = f"{stacked.seconds * 1e6:.0f} µs stacked, and {listed.seconds * 1e6:.0f} µs listed"
            if form == "trial" and stacked.seconds >= listed.seconds:
                raise DeclinedError(f"one layer's experts took {self._times}")
        except DeclinedError:
            self._unstack_all()
            raise

    def after_reloading(self) -> None:
        """Weights that are written or moved need nothing. A reload that processes them again makes new operators."""
        if self.why_off is None:
            try:
                self._stack_all()
            except DeclinedError as error:
                self._unstack_all()
                self.step_aside(str(error))

    def describe(self) -> str:
        return f"{len(self._layers)} layers take their experts stacked; one layer's took {self._times}."

    def _try_both(self, compile_config: Any) -> tuple[_Outcome, _Outcome]:
        """Times the first layer listed, stacks all, and times it again."""
        compiled = torch.compile(_call, **compile_config.get_compile_args())
        listed = _timed(compiled, self._layers[0])
        self._stack_all()
        return listed, _timed(compiled, self._layers[0])

    @torch.inference_mode()
    def _stack_all(self) -> None:
        for layer in self._layers:
            if not is_stacked(layer):
                arguments = sample_call(layer)
                listed = bits_of(layer.moe_op(*arguments))
                stack(layer)
                if bits_of(layer.moe_op(*arguments)) != listed:
                    raise DeclinedError("the experts' lists do not hold the values of the layer's stacked weights")

    def _unstack_all(self) -> None:
        for layer in filter(is_stacked, self._layers):
            unstack(layer)


def stack(layer: Any) -> None:
    """From now on `layer.moe_op` cuts its lists from the layer's parameters, as they are at each call."""
    op = layer.moe_op
    lists = _lists_of(op)
    stacks = tuple(_Stack(name, _source(layer, name, pieces), tuple(pieces[0].shape)) for name, pieces in lists.items())
    for name in lists:
        del vars(op)[name]
    vars(op)["hpu_tp_layer"] = layer  # As a submodule it would make a cycle.
    op.__class__ = _stacked_class(op.__class__, stacks)


def unstack(layer: Any) -> None:
    op = layer.moe_op
    op.__class__ = op.__class__.__base__
    del vars(op)["hpu_tp_layer"]
    op._cache_weight_lists()


def is_stacked(layer: Any) -> bool:
    return "hpu_tp_layer" in vars(layer.moe_op)


def _lists_of(op: Any) -> dict[str, tuple[Tensor, ...]]:
    return {name: pieces for name in _WEIGHTS | _SCALES if (pieces := vars(op).get(name))}


def _source(layer: Any, name: str, pieces: tuple[Tensor, ...]) -> str:
    for source in (_WEIGHTS | _SCALES)[name]:
        stacked = getattr(layer, source, None)
        if stacked is not None and stacked.numel() == len(pieces) * pieces[0].numel():
            return source
    if name in _WEIGHTS:
        raise DeclinedError("the layer has no stacked weights, and stacking them would take a second copy")
    # vllm-gaudi spreads a per-tensor scale over each expert's channels once, and never changes or moves the result.
    source = f"hpu_tp{name}"
    vars(layer)[source] = torch.stack(pieces)
    return source


@functools.cache  # Layers share their compiled code only if they share their classes.
def _stacked_class(listed_class: type, stacks: tuple[_Stack, ...]) -> type:
    lists = {each.name: _pieces_of(each.source, each.shape) for each in stacks}
    return type(f"Stacked{listed_class.__name__}", (listed_class,), lists)


def _pieces_of(source: str, shape: tuple[int, ...]) -> property:
    def cut(op: Any) -> tuple[Tensor, ...]:
        stacked = getattr(op.hpu_tp_layer, source)
        if stacked.dim() != len(shape) + 1:
            stacked = stacked.view(-1, *shape)
        return stacked.unbind(0)

    def ignore(op: Any, pieces: object) -> None:
        """The operator makes its lists again whenever the model moves."""

    return property(cut, ignore)


def _call(op: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
    return op(*arguments)


@torch.inference_mode()
def _timed(compiled: Callable[..., Tensor], layer: Any) -> _Outcome:
    """Each call lasts until its result is back, so that the host and the device both count. The first compiles."""
    arguments = sample_call(layer)
    seconds = []
    for _ in range(_TIMED_CALLS):
        start = time.perf_counter()
        bits = bits_of(compiled(layer.moe_op, *arguments))
        seconds.append(time.perf_counter() - start)
    return _Outcome(bits, min(seconds))
