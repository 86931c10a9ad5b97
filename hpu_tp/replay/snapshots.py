"""Copies of the containers that a layer can reach, and a quick test of whether they still match."""

import ctypes
import gc
import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from operator import is_
from typing import Any

import torch

MISSING = object()
"""The value of an entry that is not there."""
WHOLE = object()
"""In place of a key: all of a list, a set, a closure's cell or an object with slots."""

CAN_WATCH = sys.implementation.name == "cpython" and sys.version_info < (3, 13) and sys.maxsize > 2**32
"""Up to 3.12, CPython gives a dict a new version at each change (PEP 509). Comparing entries costs more than guards."""
_WORD = 8
_CLASS_OFFSET = object.__basicsize__ - _WORD
_VERSION_OFFSET = object.__basicsize__ + _WORD


def identical(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


@dataclass(slots=True, eq=False)
class Snapshot:
    """What one container held, apart from its `varying` entries. With `names`, only those entries of a dict count."""

    container: Any
    label: str
    varying: set[Hashable]
    names: set[str] | None = None
    writable: bool = True
    held: Any = None

    def __post_init__(self) -> None:
        self.held = self._read()

    def include(self, name: str) -> None:
        assert self.names is not None
        self.names.add(name)
        if name not in self.varying:
            self.held[name] = self.container.get(name, MISSING)

    def changes(self) -> list[Hashable]:
        """The keys whose values are other objects now, or WHOLE."""
        now, held = self._read(), self.held
        if WHOLE in self.varying:
            return []
        if isinstance(held, list):
            return [] if identical(now, held) else [WHOLE]
        if identical(now.values(), held.values()) and identical(now, held):
            return []
        keys = [key for key in now.keys() | held.keys() if now.get(key, MISSING) is not held.get(key, MISSING)]
        return keys or ([] if self.names is not None or list(now) == list(held) else [WHOLE])

    def describe(self, key: Hashable) -> str:
        return self.label if key is WHOLE else f"{self.label}.{key}"

    def _read(self) -> Any:
        container = self.container
        if not isinstance(container, dict):
            return [] if self.varying else gc.get_referents(container)
        entries = dict(container) if self.names is None else {key: container.get(key, MISSING) for key in self.names}
        for key in self.varying:
            entries.pop(key, None)
        return entries


@dataclass(slots=True, eq=False)
class Section:
    """A part of the state, such as what one layer alone reaches."""

    snapshots: list[Snapshot] = field(default_factory=list)
    instances: list[tuple[object, type]] = field(default_factory=list)
    addresses: list[tuple[torch.Tensor, int]] = field(default_factory=list)
    places: list[tuple[Snapshot, Hashable]] = field(default_factory=list)
    """The varying entries. They are inputs of each call, as its arguments are."""
    _quick: "_QuickTest | None" = None

    def read_places(self) -> list[Any]:
        return [each.container if key is WHOLE else each.container.get(key, MISSING) for each, key in self.places]

    def unchanged(self) -> bool:
        if self._quick is None:
            self._quick = _QuickTest(self)
        return self._quick.passes()


class _QuickTest:
    """A step asks this of some 20,000 containers and objects, so Python visits only those that have been touched."""

    def __init__(self, section: Section) -> None:
        self.dicts = [each for each in section.snapshots if isinstance(each.container, dict)]
        self.instances = section.instances
        others = [each for each in section.snapshots if not (isinstance(each.container, dict) or each.varying)]
        self.others = [each.container for each in others]
        self.held = [item for each in others for item in each.held]
        self.sized = [each.container for each in others if isinstance(each.container, list | set)]
        self.sizes = list(map(len, self.sized))
        self.tensors = [tensor for tensor, _ in section.addresses]
        self.addresses = [address for _, address in section.addresses]
        words = [id(each.container) + _VERSION_OFFSET for each in self.dicts]
        words += [id(instance) + _CLASS_OFFSET for instance, _ in self.instances]
        self.words = _Words(words)

    def passes(self) -> bool:
        if any(map(self._differs, self.words.changed())):
            return False
        self.words.accept()
        return (
            identical(gc.get_referents(*self.others), self.held)
            and list(map(len, self.sized)) == self.sizes
            and list(map(torch.Tensor.data_ptr, self.tensors)) == self.addresses
        )

    def _differs(self, index: int) -> bool:
        if index < len(self.dicts):
            return bool(self.dicts[index].changes())
        instance, kind = self.instances[index - len(self.dicts)]
        return type(instance) is not kind


class _Words:
    """Reads words in the headers of living objects with one gather, which takes a tenth of the time of any loop."""

    def __init__(self, addresses: Sequence[int]) -> None:
        start = min(addresses, default=id(self))
        self._memory = (ctypes.c_char * (max(addresses, default=start) - start + _WORD)).from_address(start)
        indices = [(address - start) // _WORD for address in addresses]
        self._indices, self._order = torch.tensor(indices, dtype=torch.int64, device="cpu").sort()
        self._accepted = self._read = torch.zeros_like(self._indices)

    def changed(self) -> list[int]:
        # Most of that span is not mapped, so no tensor over it may outlive this line.
        self._read = torch.frombuffer(self._memory, dtype=torch.int64).index_select(0, self._indices)
        return [] if self._read.equal(self._accepted) else self._order[self._read != self._accepted].tolist()

    def accept(self) -> None:
        self._accepted = self._read
