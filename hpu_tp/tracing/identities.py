"""Numbers for tensors and Works, without keeping them alive: a live tensor is an output of the lazy graph."""

import itertools
import weakref
from collections import Counter, deque


class Identities:
    """Several objects may share a number, as a tensor does with its `detach()`. It dies with the last of them."""

    def __init__(self) -> None:
        # Objects die at any moment, in any thread, so deaths wait here for the recorder.
        self.died: deque[int] = deque()
        self._numbers: dict[int, int] = {}
        self._references: dict[int, weakref.ref] = {}
        self._holders: Counter[int] = Counter()
        self._next = itertools.count(1)

    def find(self, thing: object) -> int | None:
        return self._numbers.get(id(thing))

    def add(self, thing: object, number: int | None = None) -> int:
        address = id(thing)
        if address in self._numbers:
            self._forget(address)
        self._numbers[address] = number = number or next(self._next)
        self._holders[number] += 1
        self._references[address] = weakref.ref(thing, lambda _: self._forget(address))
        return number

    def clear(self) -> None:
        self._references.clear()

    def _forget(self, address: int) -> None:
        number = self._numbers.pop(address)
        self._references.pop(address, None)
        self._holders[number] -= 1
        if not self._holders[number]:
            del self._holders[number]
            self.died.append(number)
