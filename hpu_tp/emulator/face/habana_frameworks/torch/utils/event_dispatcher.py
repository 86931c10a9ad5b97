"""Events."""

from hpu_tp.emulator.metrics import EventDispatcher, EventId
