"""A dict as MessagePack, with its tensors set aside in packs of one dtype.

MessagePack knows no tuples, sets or tensors, so every container becomes a list that starts with its kind.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import msgspec
import torch
from torch import Tensor

from hpu_tp.errors import InputError

MAX_DEPTH = 64
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.OrderedDict)}


class ObjectCodec(NamedTuple):
    """How to send values of any other type."""

    encode: Callable[[Any], bytes]
    decode: Callable[[bytes], Any]


class Route(Protocol):
    """Takes a message from rank `src` to the rest of its group."""

    def send(self, message: bytes, src: int) -> None: ...
    def receive(self, src: int) -> bytes | bytearray | memoryview: ...


class Pack(msgspec.Struct, array_like=True):
    """Tensors that lie end to end. `data` holds them if they travel in the message itself."""

    dtype: str
    device: str
    shapes: list[Sequence[int]] = []
    data: bytearray | None = None


class Message(msgspec.Struct, array_like=True):
    """A `refusal` lets the receivers fail with the sender, instead of waiting for it.

    `position` is the number of collectives that the sender had run on its Communicator.
    """

    position: int
    tree: Any = None
    packs: list[Pack] = []
    refusal: str = ""


class Flattener:
    """Collects `packs`, and the `tensors` of each. Without `packed`, every tensor has a pack to itself."""

    def __init__(self, packed: bool, objects: ObjectCodec | None) -> None:
        self.packs: list[Pack] = []
        self.tensors: list[list[Tensor]] = []
        self._packed = packed
        self._objects = objects
        self._numbers: dict[object, int] = {}

    def flatten(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return value
        if isinstance(value, Tensor):
            return self._set_aside(value)
        if depth > MAX_DEPTH:
            raise InputError(f"it nests more than {MAX_DEPTH} deep, or contains itself: flatten it")
        if kind in _MAPPINGS.values():
            return [kind.__name__, self._each(list(value), depth), self._each(list(value.values()), depth)]
        if kind in _SEQUENCES.values():
            return [kind.__name__, self._each(list(value), depth)]
        if kind is torch.dtype:
            return ["dtype", _name_of(value)]
        if self._objects is None:
            raise InputError(
                f"it holds a {kind.__name__}: use tensors, numbers, text, bytes, None and plain containers"
            )
        return ["object", self._objects.encode(value)]

    def _each(self, values: list[Any], depth: int) -> list[Any]:
        if _SCALARS.issuperset(map(type, values)):
            return values
        return [self.flatten(value, depth + 1) for value in values]

    def _set_aside(self, tensor: Tensor) -> list[Any]:
        if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_quantized:
            raise InputError("it holds a sparse, quantized or meta tensor: send a dense one")
        key = (tensor.dtype, tensor.device) if self._packed else len(self.packs)
        number = self._numbers.setdefault(key, len(self.packs))
        if number == len(self.packs):
            self.packs.append(Pack(_name_of(tensor.dtype), tensor.device.type))
            self.tensors.append([])
        self.packs[number].shapes.append(tuple(tensor.shape))
        self.tensors[number].append(tensor)
        return ["tensor", number, len(self.tensors[number]) - 1]


def rebuild(node: Any, tensors: list[list[Tensor]], objects: ObjectCodec | None) -> Any:
    def each(nodes: list[Any]) -> list[Any]:
        return [rebuild(node, tensors, objects) if type(node) is list else node for node in nodes]

    match node:
        case ["tensor", pack, index]:
            return tensors[pack][index]
        case ["dtype", name]:
            return getattr(torch, name)
        case ["object", data]:
            if objects is None:
                raise InputError("the sender of this dict passed `objects`: pass the same on every rank")
            return objects.decode(data)
        case [kind, keys, values]:
            return _MAPPINGS[kind](zip(each(keys), each(values), strict=True))
    kind, items = node
    return _SEQUENCES[kind](each(items))


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
