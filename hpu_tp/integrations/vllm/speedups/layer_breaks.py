"""Judges the break that the runner makes after each layer, in decode steps.

It launches nothing after a layer that ends in a collective. After one that ends in a norm, it is a launch that guards
nothing. Prompts and single ranks keep it, since it bounds the size of their graphs and the time to compile them.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from hpu_tp import bridge
from hpu_tp.integrations.vllm.hook_points import DeclinedError, find
from hpu_tp.integrations.vllm.parts import Part
from hpu_tp.integrations.vllm.speedups.steps import judged_breaks

Hook = Callable[[nn.Module, Any, Any], Any]


class LayerBreaks(Part):
    name = "layer_breaks"

    def after_loading(self) -> None:
        self._breaks = judged_breaks(self.settings)
        if self.vllm_config.model_config.enforce_eager:
            raise DeclinedError("only a step that an HPU graph captures is judged")
        self._context = find("vllm.forward_context", "get_forward_context")
        is_break = functools.cache(self._is_runners_break)
        found = [
            (layer._forward_hooks, key, hook)
            for layer in self.model.modules()
            for key, hook in layer._forward_hooks.items()
            if is_break(hook)
        ]
        if not found:
            raise DeclinedError("the runner makes no break after this model's layers")
        for hooks, key, hook in found:
            hooks[key] = functools.partial(self._judge, hook)

    def describe(self) -> str:
        return "A decode step drops the break after a layer, where that is a launch and guards nothing."

    def _is_runners_break(self, hook: Hook) -> bool:
        """A hook of the runner's that makes one break, and has no use for the layer or its tensors."""
        if getattr(inspect.unwrap(hook), "__module__", None) != type(self.runner).__module__:
            return False
        causes: list[str] = []
        nothing: Any = object()
        try:
            with bridge.intercept_marks(causes.append):
                result = hook(nothing, nothing, nothing)
        except (AttributeError, TypeError):
            return False
        return causes == ["mark_step"] and result in (None, nothing)

    def _judge(self, hook: Hook, layer: nn.Module, args: Any, output: Any) -> Any:
        is_prompt = getattr(self._context().attn_metadata, "is_prompt", True)
        if is_prompt or self._breaks.after_layer(output) != "drop":
            hook(layer, args, output)
        return output
