"""Gets hold of each model between its construction and the loading of its weights."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from hpu_tp.integrations.vllm.hook_points import find, moved

_LOADERS = "vllm.model_executor.model_loader"
Initializer = Callable[..., nn.Module]


def find_initializer() -> Initializer:
    """Every loader builds its model through this function, whichever plugin registered the model's class."""
    initialize_model = find(f"{_LOADERS}.base_loader", "initialize_model")
    if "vllm_config" not in inspect.signature(initialize_model).parameters:
        raise moved("initialize_model takes no vllm_config")
    return initialize_model


def after_initializing(initialize_model: Initializer, adapt: Callable[[nn.Module, Any], None]) -> None:
    depth = 0

    @functools.wraps(initialize_model)
    def initialize_and_adapt(vllm_config: Any, *args: Any, **kwargs: Any) -> nn.Module:
        nonlocal depth
        depth += 1
        try:
            model = initialize_model(vllm_config, *args, **kwargs)
        finally:
            depth -= 1
        if depth == 0:  # A multimodal model builds its language model through the same function.
            with find("vllm.config", "set_current_vllm_config")(vllm_config):
                adapt(model, vllm_config)
            _record_for_reloading(model)
        return model

    # The loaders import the function by name.
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("initialize_model") is initialize_model:
            vars(module)["initialize_model"] = initialize_and_adapt


def _record_for_reloading(model: nn.Module) -> None:
    """A vLLM that can reload weights noted every parameter's shape and loader, before the plugin changed some."""
    record = getattr(sys.modules.get(f"{_LOADERS}.utils"), "record_metadata_for_reloading", None)
    if record is not None:
        record(model)
