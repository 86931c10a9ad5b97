"""Finds the names that the plugin relies on, in a vLLM of any version."""

import importlib
import inspect
import operator
from collections.abc import Callable
from typing import Any

from hpu_tp.errors import HpuTpError


class MovedHookError(HpuTpError):
    """This vLLM is not built as the plugin expects."""


def moved(what: str) -> MovedHookError:
    version = getattr(importlib.import_module("vllm"), "__version__", "of unknown version")
    return MovedHookError(
        f"hpu_tp cannot hook into vLLM {version}: {what}. "
        "Use a version listed in hpu_tp's docs/runners.md, or set HPU_TP_MODE=off"
    )


def find(module: str, name: str) -> Any:
    try:
        return operator.attrgetter(name)(importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise moved(f"{module}.{name} is missing ({error})") from error


def require_parameters(function: Callable[..., Any], *expected: str) -> None:
    found = tuple(inspect.signature(function).parameters)
    if found != expected:
        raise moved(f"{function.__qualname__} takes ({', '.join(found)}), not ({', '.join(expected)})")
