"""Finds the names that the plugin relies on, in a vLLM of any version, and hooks into them."""

import functools
import importlib
import inspect
import logging
import operator
import sys
from collections.abc import Callable
from typing import Any

from hpu_tp.errors import HpuTpError

# A child of vLLM's logger, so that it shares vLLM's handler and level.
logger = logging.getLogger("vllm.hpu_tp")


class DeclinedError(HpuTpError):
    """A part does not know this vLLM, runner or model. The message is a clause that follows "because"."""


class WrongAnswersError(HpuTpError):
    """The server would give wrong answers that no part can correct, so it must not start."""


def find(module: str, name: str) -> Any:
    try:
        return operator.attrgetter(name)(importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise DeclinedError(f"{module}.{name} is missing") from error


def require_parameters(function: Callable[..., Any], *expected: str) -> None:
    found = tuple(inspect.signature(function).parameters)
    if found != expected:
        raise DeclinedError(f"{function.__qualname__} takes ({', '.join(found)}), not ({', '.join(expected)})")


def surround(
    owner: Any, name: str, before: Callable[[], None] = lambda: None, after: Callable[[], None] = lambda: None
) -> None:
    """Adds to each call of this object's method, if it has one of that name."""
    if (method := getattr(owner, name, None)) is None:
        return

    @functools.wraps(method)
    def surrounded(*args: Any, **kwargs: Any) -> Any:
        before()
        result = method(*args, **kwargs)
        after()
        return result

    vars(owner)[name] = surrounded


def replace_everywhere(name: str, stock: Callable[..., Any], ours: Callable[..., Any]) -> None:
    """For a function that other modules import by name."""
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get(name) is stock:
            vars(module)[name] = ours


def runner_method(runner: Any, name: str) -> Callable[..., Any]:
    if (method := getattr(runner, name, None)) is None:
        raise DeclinedError(f"this runner has no {name}")
    return method


def wrap_method(runner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Sends calls of the runner's method to `wrapper`, which gets that method as its first argument."""
    setattr(runner, name, functools.partial(wrapper, runner_method(runner, name)))
