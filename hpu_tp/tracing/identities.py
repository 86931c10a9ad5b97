"""Numbers for tensors and Works, without keeping them alive: a live tensor is an output of the lazy graph."""

import itertools
import weakref
from collections import deque


class _KeyedWeakref(weakref.ref):
    """It carries its own key, since a closure for each would keep the garbage collector busy."""

    __slots__ = ("address",)
    address: int


class Identities:
    def __init__(self) -> None:
        # Objects die at any moment, in any thread, so deaths wait here for the recorder.
        self.died: deque[int] = deque()
        self.by_address: dict[int, int] = {}
        self._references: dict[int, _KeyedWeakref] = {}
        self._next = itertools.count(1)
        self._on_death = self._forget

    def find(self, thing: object) -> int | None:
        return self.by_address.get(id(thing))

    def add(self, thing: object, number: int | None = None) -> int:
        address = id(thing)
        if address in self.by_address:
            self._forget(self._references[address])
        number = number or next(self._next)
        reference = _KeyedWeakref(thing, self._on_death)
        reference.address = address
        self.by_address[address] = number
        self._references[address] = reference
        return number

    def reserve(self) -> int:
        """A number for something that does not exist yet."""
        return next(self._next)

    def clear(self) -> None:
        self._references.clear()
        self.by_address.clear()

    def _forget(self, reference: _KeyedWeakref) -> None:
        if self._references.pop(reference.address, None) is not None:
            self.died.append(self.by_address.pop(reference.address))
