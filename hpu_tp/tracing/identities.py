"""Numbers for tensors and Works, without keeping them alive: a live tensor is an output of the lazy graph."""

import itertools
import weakref
from collections import deque
from functools import partial


class Identities:
    def __init__(self) -> None:
        # Objects die at any moment, in any thread, so deaths wait here for the recorder.
        self.died: deque[int] = deque()
        self.by_address: dict[int, int] = {}
        self._references: dict[int, weakref.ref] = {}
        self._next = itertools.count(1)

    def find(self, thing: object) -> int | None:
        return self.by_address.get(id(thing))

    def add(self, thing: object, number: int | None = None) -> int:
        address = id(thing)
        if address in self.by_address:
            self._forget(address)
        self.by_address[address] = number = number or next(self._next)
        self._references[address] = weakref.ref(thing, partial(self._forget, address))
        return number

    def clear(self) -> None:
        self._references.clear()

    def _forget(self, address: int, _reference: object = None) -> None:
        self._references.pop(address, None)
        self.died.append(self.by_address.pop(address))
