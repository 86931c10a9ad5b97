"""Events."""

from hpu_tp.emulator.metrics import EventDispatcher, EventId
from hpu_tp.emulator.unsupported import missing_attributes

__all__ = ["EventDispatcher", "EventId"]
__getattr__ = missing_attributes(__name__)
