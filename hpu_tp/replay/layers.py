"""Finds the compiled modules of a model, and gets between them and their callers."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_compiling

from hpu_tp.replay.observe import Rewritten
from hpu_tp.replay.recording import Constants


class LayerVerdict(NamedTuple):
    replayed: bool
    reason: str


class Layer:
    """A compiled module. While it is installed, its calls go to `handler(layer, args, kwargs)`."""

    def __init__(self, name: str, module: nn.Module, attribute: str, handler: Callable[..., Any]) -> None:
        self.name, self.module, self._attribute = name, module, attribute
        self.guarded = guarded = vars(module)[attribute]
        self.verdict = LayerVerdict(False, "it has not yet been called twice with the same kind of inputs")
        self.index: int | None = None
        self.audited = self.new_keys = 0
        self.ran_a_graph = False
        """In its last observed call. If so, a new bucket most likely runs a known one."""
        self.keys_met: dict[int, None] = {}
        self.forget()

        @functools.wraps(guarded, updated=())
        def entry(*args: Any, **kwargs: Any) -> Any:
            return guarded(*args, **kwargs) if is_compiling() else handler(self, args, kwargs)

        self._entry = vars(module)[attribute] = entry

    def forget(self) -> None:
        self.constants: list[Constants] = []
        self.rewritten: dict[str, Rewritten] = {}
        """The forms of its `forward` that its recordings come from."""

    def is_installed(self) -> bool:
        return vars(self.module).get(self._attribute) is self._entry

    def uninstall(self) -> None:
        if self.is_installed():
            vars(self.module)[self._attribute] = self.guarded
        self.index = None


def find_layers(model: nn.Module, earlier: list[Layer], handler: Callable[..., Any]) -> list[Layer]:
    """The outermost compiled modules. Those of `earlier` that are still there stay the same objects."""
    known = {id(layer.module): layer for layer in earlier if layer.is_installed()}
    met: set[int] = set()

    def search(parent: nn.Module, prefix: str) -> Iterator[Layer]:
        for name, module in parent.named_children():
            if id(module) in met:
                continue
            met.add(id(module))
            if id(module) in known:
                yield known[id(module)]
            elif attribute := _compiled_attribute(module):
                yield Layer(prefix + name, module, attribute, handler)
            else:
                yield from search(module, f"{prefix}{name}.")

    layers = list(search(model, ""))
    for layer in set(earlier).difference(layers):
        layer.uninstall()
    for index, layer in enumerate(layers):
        layer.index = index
    return layers


def _compiled_attribute(module: nn.Module) -> str | None:
    """However a module was compiled, one of its attributes is then a function that `torch.compile` made."""
    for name, value in vars(module).items():
        if callable(value) and "get_compiler_config" in getattr(value, "__dict__", ()):
            return name
    return None
