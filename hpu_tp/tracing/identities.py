"""Numbers for tensors and Works, without keeping them alive: a live tensor is an output of the lazy graph."""

import itertools
import weakref
from collections import deque
from functools import partial


class Identities:
    """Several objects may share a number, as a tensor does with its `detach()`. It dies with the last of them."""

    def __init__(self) -> None:
        # Objects die at any moment, in any thread, so deaths wait here for the recorder.
        self.died: deque[int] = deque()
        self.by_address: dict[int, int] = {}
        self._references: dict[int, weakref.ref] = {}
        self._sharers: dict[int, int] = {}  # How many more objects than one have a number.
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

    def share(self, thing: object, number: int) -> None:
        self._sharers[number] = self._sharers.get(number, 0) + 1
        self.add(thing, number)

    def clear(self) -> None:
        self._references.clear()

    def _forget(self, address: int, _reference: object = None) -> None:
        number = self.by_address.pop(address)
        self._references.pop(address, None)
        if number not in self._sharers:
            self.died.append(number)
        elif others := self._sharers.pop(number) - 1:
            self._sharers[number] = others
