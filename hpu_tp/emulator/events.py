"""The bridge's event dispatcher."""

import enum
import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

Callback = Callable[[float, list[tuple[str, Any]]], None]


class EventId(enum.Enum):
    GRAPH_COMPILATION = enum.auto()
    CPU_FALLBACK = enum.auto()
    CACHE_HIT = enum.auto()
    CACHE_MISS = enum.auto()
    MEMORY_DEFRAGMENTATION = enum.auto()
    MARK_STEP = enum.auto()


class EventDispatcher:
    def __init__(self) -> None:
        self._subscribers: dict[int, tuple[EventId, Callback]] = {}
        self._handles = itertools.count(1)

    @staticmethod
    @functools.cache
    def instance() -> "EventDispatcher":
        return EventDispatcher()

    def subscribe(self, event: EventId, callback: Callback) -> int:
        handle = next(self._handles)
        self._subscribers[handle] = event, callback
        return handle

    def unsubscribe(self, handle: int) -> None:
        del self._subscribers[handle]

    def publish(self, event: EventId, params: list[tuple[str, Any]]) -> None:
        for wanted, callback in list(self._subscribers.values()):
            if wanted is event:
                callback(time.time(), params)
