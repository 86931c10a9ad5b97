"""Shortens the way from a model's loop to its compiled layers. Once those are replayed, it is a tenth of the step."""

import functools
from typing import Any

import torch
from torch import nn

from hpu_tp.replay import internals


def shorten_layer_loop(model: nn.Module) -> None:
    for stack in model.modules():
        if type(stack) is nn.ModuleList and (wrappers := list(filter(_is_wrapper, stack))):
            stack.__class__ = _Layers
            for wrapper in wrappers:
                wrapper_class: Any = type(wrapper)
                wrapper.__class__ = _with_direct_call(wrapper_class)


def _is_wrapper(module: nn.Module | None) -> bool:
    return module is not None and "_orig_mod" in module._modules


class _Layers(nn.ModuleList):
    """vllm-gaudi's models slice their layers in every step, which would build a new list of modules."""

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice) and index.indices(len(self)) == (0, len(self), 1):
            return self
        return super().__getitem__(index)


@functools.cache
def _with_direct_call(wrapper_class: Any) -> Any:
    """All that torch.compile's wrapper does on the way to its `forward` is for the sake of hooks."""

    def call(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() or internals.has_global_hooks() or internals.forward_hooks(wrapper) != ():
            return wrapper_class.__call__(wrapper, *args, **kwargs)
        return wrapper.forward(*args, **kwargs)

    def reduce(wrapper: Any) -> tuple[Any, ...]:
        """A copy or a pickle gets torch's own class, since this one cannot be imported."""
        _, *rest = wrapper_class.__reduce__(wrapper)
        return wrapper_class, *rest

    return type(wrapper_class.__name__, (wrapper_class,), {"__call__": call, "__reduce__": reduce})
