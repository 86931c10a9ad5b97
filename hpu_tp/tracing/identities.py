"""Numbers for tensors and Works, without keeping them alive: a live tensor is an output of the lazy graph."""

import itertools
import weakref
from collections import deque


class Identities:
    def __init__(self) -> None:
        # Objects die at any moment, in any thread, so deaths wait here for the recorder.
        self.died: deque[int] = deque()
        self._by_address: dict[int, tuple[int, weakref.ref[object]]] = {}
        self._next = itertools.count(1)

    def find(self, thing: object) -> int:
        """0 if it has no number."""
        number, _ = self._by_address.get(id(thing), (0, None))
        return number

    def add(self, thing: object, number: int | None = None) -> int:
        address = id(thing)
        self._forget(address)
        number = number or self.reserve()
        self._by_address[address] = number, weakref.ref(thing, lambda _: self._forget(address))
        return number

    def reserve(self) -> int:
        """A number for something that does not exist yet."""
        return next(self._next)

    def clear(self) -> None:
        self._by_address.clear()

    def _forget(self, address: int) -> None:
        number, _ = self._by_address.pop(address, (0, None))
        if number:
            self.died.append(number)
