"""Every private name of torch that replay relies on."""

import operator
from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any

import torch
from torch import nn

_REQUIRED = (
    "_C._dynamo.eval_frame._debug_get_cache_entry_list",
    "_C._dynamo.guards.TensorGuards",
    "_C._is_any_autocast_enabled",
    "_C._is_torch_function_enabled",
    "_C.DisableTorchFunctionSubclass",
    "_dynamo.utils",
    "ops.aten.view.default._op",
    "nn.Module._call_impl",
    "nn.Module._wrapped_call_impl",
    "nn.modules.module._global_forward_hooks",
    "nn.modules.module._global_forward_pre_hooks",
)
_HOOK_TABLES = ("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_pre_hooks")

PLAIN_HELPERS: dict[str, Callable[..., Any]] = {
    "call_size": lambda tensor, dimension: tensor.shape[dimension],
    "object_setattr_ignore_descriptor": lambda owner, name, value: operator.setitem(owner.__dict__, name, value),
    "record_pregraph_bytecode_enter": lambda: None,
    "record_pregraph_bytecode_exit": lambda span: None,
}
"""What these functions of `helpers_module()` come to, where neither Dynamo nor its profiling is on."""


def why_unfit() -> str | None:
    for owner, names in (torch, _REQUIRED), (nn.Module(), _HOOK_TABLES):
        for name in names:
            try:
                operator.attrgetter(name)(owner)
            except AttributeError:
                return f"torch {torch.__version__} lacks {name}"
    return None


def helpers_module() -> Any:
    return torch._dynamo.utils


def is_compiled(value: Any) -> bool:
    return callable(value) and "get_compiler_config" in getattr(value, "__dict__", ())


def module_called_by(function: Any) -> nn.Module | None:
    """The module, if `function` is torch's own way to call one: its hooks, and its `forward`."""
    if isinstance(function, MethodType) and function.__func__ in (nn.Module._wrapped_call_impl, nn.Module._call_impl):
        return function.__self__  # type: ignore[return-value]
    return None


def forward_hooks(module: nn.Module) -> tuple[Callable[..., Any], ...] | None:
    """The module's plain forward hooks, or None if it has any other kind."""
    if module._forward_pre_hooks or module._forward_hooks_with_kwargs:
        return None
    return tuple(module._forward_hooks.values())


def has_global_hooks() -> bool:
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)


def latest_rewrite(code: CodeType) -> CodeType | None:
    """Of the code that Dynamo may run in place of `code`, the one that it has most likely run last."""
    entries = torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code)
    return entries[0].code if entries else None


def tensor_guards(tensors: Any) -> Any:
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


def graph_names(code: CodeType) -> list[str]:
    """The globals under which rewritten code finds its compiled graphs."""
    return [name for name in code.co_names if name.startswith("__compiled_fn")]


def follows_a_break(code: CodeType) -> bool:
    """Whether it calls a graph, or is the rest of a function after a graph break."""
    return bool(graph_names(code)) or code.co_name.startswith("torch_dynamo_resume_in")


def kernel_of(target: Any) -> Any:
    """What an operator's overload calls. None for anything else."""
    return target._op if type(target) is torch._ops.OpOverload else None


def is_autocast_on() -> bool:
    return torch._C._is_any_autocast_enabled()


def subclasses_see_operators() -> bool:
    return torch._C._is_torch_function_enabled()


def call_hidden_from_subclasses(function: Callable[..., Any], *args: Any) -> Any:
    """As one of torch's wrappers does, where the graph already holds what tensor subclasses add to each operator."""
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args)
