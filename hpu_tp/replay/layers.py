"""Finds the compiled layers of a model, and gets between them and their callers."""

import functools
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_compiling

from hpu_tp.replay import internals

_STACKS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


class LayerVerdict(NamedTuple):
    replayed: bool
    reason: str


UNSEEN = LayerVerdict(False, "it has not yet been called three times with the same kind of inputs")


class Layer:
    """A compiled module. While it is installed, its calls go to `handler(layer, args, kwargs)`."""

    def __init__(self, name: str, module: nn.Module, attribute: str, handler: Callable[..., Any]) -> None:
        self.name = name
        self.module = module
        self.attribute = attribute
        self.guarded = vars(module)[attribute]
        self.verdict = UNSEEN
        self.runs_in_steps = False  # A vision tower's never do.
        self._compiled = self.guarded.__wrapped__
        self.hooked = internals.module_called_by(self._compiled)
        """The module whose hooks Dynamo leaves outside the compiled code, if there is one."""

        @functools.wraps(self.guarded, updated=())
        def entry(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return self.guarded(*args, **kwargs)
            return handler(self, args, kwargs)

        self.entry = entry
        vars(module)[attribute] = entry

    def resolve(self, args: tuple[Any, ...]) -> tuple[FunctionType, tuple[Any, ...], tuple[Any, ...]] | None:
        """The function that Dynamo rewrites, its arguments, and the hooks that follow it. Or None, and a verdict."""
        function, hooks = self._compiled, ()
        if self.hooked is not None:
            function = self.hooked.forward
            hooks = internals.forward_hooks(self.hooked)  # type: ignore[assignment]
        if type(function) is MethodType:
            args = (function.__self__, *args)
            function = function.__func__
        if hooks is None:
            self.verdict = LayerVerdict(False, "it has a hook that runs before it, or one that takes keywords")
        elif type(function) is not FunctionType:
            self.verdict = LayerVerdict(False, f"its forward is a {type(function).__name__}, and not a function")
        else:
            return function, args, hooks
        return None


def find_layers(model: nn.Module, earlier: list[Layer], handler: Callable[..., Any]) -> list[Layer]:
    """The outermost compiled modules that stand in a stack. Those of `earlier` that are still there stay the same."""
    known = {id(each.module): each for each in earlier if vars(each.module).get(each.attribute) is each.entry}
    met: set[int] = set()

    def search(parent: nn.Module, prefix: str) -> Iterator[Layer]:
        for name, module in parent.named_children():
            if id(module) in met:
                continue
            met.add(id(module))
            # However a module was compiled, one of its attributes is then a function that `torch.compile` made.
            attribute = next((key for key, value in vars(module).items() if internals.is_compiled(value)), None)
            if id(module) in known:
                yield known[id(module)]
            elif attribute is None:
                yield from search(module, f"{prefix}{name}.")
            elif isinstance(parent, _STACKS):
                yield Layer(prefix + name, module, attribute, handler)

    return list(search(model, ""))
