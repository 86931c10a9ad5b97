"""The bridge's own operators in `torch.ops.hpu`, as plain definitions. Each is one node, as on a Gaudi."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from hpu_tp.emulator.compiling import hidden_from_dynamo
from hpu_tp.emulator.operators import dispatch

Definition = TypeVar("Definition", bound=Callable[..., Any])
_library = torch.library.Library("hpu", "FRAGMENT")


def hpu_operator(schema: str, empty_result: Callable[..., Any] | None = None) -> Callable[[Definition], Definition]:
    """`empty_result` serves torch.compile, where the definition is slow to trace or reads values."""

    def register(definition: Definition) -> Definition:
        name = schema.partition("(")[0]
        _library.define(schema)
        _library.impl(name, hidden_from_dynamo(definition), "CPU")
        _library.impl(name, empty_result or definition, "Meta")
        _library.impl(name, functools.partial(dispatch, f"hpu::{name}"), "PrivateUse1")
        return definition

    return register
