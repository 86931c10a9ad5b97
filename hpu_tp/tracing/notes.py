"""What other parts of hpu_tp tell a recording. Without one these calls do nothing, and they never load the tracer."""

from typing import Protocol


class Listener(Protocol):
    def begin_step(self) -> None: ...

    def replay_verdict(self, layer: str, replayed: bool, reason: str) -> None: ...

    def replayed_regions(self, count: int) -> None: ...


listeners: list[Listener] = []


def begin_step() -> None:
    for listener in listeners:
        listener.begin_step()


def replay_verdict(layer: str, replayed: bool, reason: str) -> None:
    for listener in listeners:
        listener.replay_verdict(layer, replayed, reason)


def replayed_regions(count: int) -> None:
    """This step called `count` compiled regions directly, without their guards."""
    for listener in listeners:
        listener.replayed_regions(count)
