"""Gathers and scatters that the device may still be running (H15).

The bridge records a collective's completion on its output's address only. A later recipe that overwrites the input
therefore races with it, unless something has waited for that output, or for a later one on the same communicator.
"""

import collections
from collections.abc import Collection

from hpu_tp.emulator.launch import Launch
from hpu_tp.emulator.memory import Buffer, poison, resolve
from hpu_tp.emulator.nodes import Collective

_DEPTH = 64  # Older collectives count as finished, which bounds the memory held here.


class InFlight:
    def __init__(self) -> None:
        self._collectives: collections.deque[Collective] = collections.deque(maxlen=_DEPTH)

    def before(self, launch: Launch) -> None:
        if not self._collectives:
            return
        self.wait_for(launch.operands)
        for collective in self._collectives:
            source = collective.source
            if source is not collective.target and any(source in node.overwrites for node in launch.recipe):
                poison(resolve(collective.operands[1]))

    def after(self, launch: Launch) -> None:
        for collective in launch.collectives:
            if self._collectives or collective.source is not collective.target:
                self._collectives.append(collective)

    def wait_for(self, buffers: Collection[Buffer]) -> None:
        drained = set()
        running: list[Collective] = []
        for collective in reversed(self._collectives):
            if collective.target in buffers:
                drained.add(collective.exchange.transport)
            if collective.exchange.transport not in drained:
                running.append(collective)
        self._collectives = collections.deque(reversed(running), maxlen=_DEPTH)

    def wait_for_all(self) -> None:
        self._collectives.clear()
