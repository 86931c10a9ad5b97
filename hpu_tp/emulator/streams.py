"""Streams and events. All work runs in one order, so only the steps that they cause are emulated."""

import contextlib
from collections.abc import Iterator

from hpu_tp.emulator.device import DEVICE
from hpu_tp.emulator.unsupported import NotEmulatedError


class Stream:
    def __init__(self, device: object = None, priority: int = 0) -> None:
        self.is_capture = False

    def query(self) -> bool:
        self.synchronize()
        return True

    def synchronize(self) -> None:
        if self is current_stream():
            DEVICE.step()
        DEVICE.in_flight.wait_for_all()

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())


class Event:
    def __init__(self, enable_timing: bool = False) -> None:
        self.enable_timing = enable_timing

    def record(self, stream: Stream | None = None) -> None:
        if stream in (None, current_stream()):
            DEVICE.step()

    def wait(self, stream: Stream | None = None) -> None:
        """What the event recorded has already run."""

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        """What the event recorded has already run."""

    def elapsed_time(self, end_event: "Event") -> float:
        raise NotEmulatedError("device time (Event.elapsed_time)")


_default = _current = Stream()


def default_stream(device: object = None) -> Stream:
    return _default


def current_stream(device: object = None) -> Stream:
    return _current


def set_stream(stream: Stream | None) -> None:
    global _current
    if stream is not None and stream is not current_stream():
        DEVICE.mark_step()
        _current = stream


@contextlib.contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    previous = current_stream()
    set_stream(stream)
    try:
        yield
    finally:
        set_stream(previous)


def synchronize(device: object = None) -> None:
    DEVICE.step()
    DEVICE.in_flight.wait_for_all()
