"""The same-host route: ZeroMQ over ipc, with one queue for each ordered pair of ranks."""

import contextlib
import importlib.util
import shutil
import socket
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpu_tp.collectives.scheduling.routes import Route, gave_up
from hpu_tp.errors import HpuTpError

_LINGER_MS = 10_000  # How long a sender that ends waits for its last messages to leave.
_LONGEST_MS = 2**31 - 1


class QueueUnavailableError(HpuTpError):
    """Raised on all ranks of the group, or on none."""


class Queue:
    """A shared inbox would let one sender's message overtake another's."""

    def __init__(self, folder: str, rank: int, size: int, seconds: float) -> None:
        import zmq

        self._zmq, self._folder, self._rank, self._seconds = zmq, folder, rank, seconds
        self._peers = [peer for peer in range(size) if peer != rank]
        context: Any = zmq.Context()
        context.rcvtimeo = context.sndtimeo = min(int(seconds * 1000), _LONGEST_MS)
        self._inboxes = {peer: context.socket(zmq.PULL) for peer in self._peers}
        self._outboxes = {peer: context.socket(zmq.PUSH) for peer in self._peers}
        weakref.finalize(self, _close, context, [*self._inboxes.values(), *self._outboxes.values()])
        try:
            for peer, inbox in self._inboxes.items():
                inbox.bind(f"ipc://{folder}/{peer}-{rank}")
        except zmq.ZMQError as error:
            raise OSError(str(error)) from error

    def connect(self) -> None:
        """Returns once every peer has reached this rank."""
        for peer, outbox in self._outboxes.items():
            outbox.connect(f"ipc://{self._folder}/{self._rank}-{peer}")
        self.send(b"", self._rank)
        for peer in self._peers:
            self.receive(peer)

    def send(self, message: bytes, src: int) -> None:
        try:
            for outbox in self._outboxes.values():
                outbox.send(message)
        except self._zmq.Again:
            raise gave_up(src, self._seconds) from None

    def receive(self, src: int) -> bytes:
        try:
            return self._inboxes[src].recv()
        except self._zmq.Again:
            raise gave_up(src, self._seconds) from None


def open_queue(setup: Route, rank: int, size: int, seconds: float) -> Queue:
    """The sockets' folder is private, and gone once they are connected, so a killed rank leaves nothing behind."""
    with _private_folder(rank) as own_folder:
        host, _, folder = _from_each(setup, f"{socket.gethostname()}:{own_folder}", rank, size)[0].partition(":")
        problem = ""
        if importlib.util.find_spec("zmq") is None:
            problem = f"rank {rank} has no pyzmq: install hpu-tp[queue]"
        elif host != socket.gethostname() or not Path(folder).is_dir():
            problem = f"rank {rank} does not share a host and a temporary folder with rank 0: run them on one host"
        else:
            try:
                queue = Queue(folder, rank, size, seconds)
            except OSError as error:
                problem = f"rank {rank} cannot open a socket ({error}): set TMPDIR to a short, local path"
        if problems := [problem for problem in _from_each(setup, problem, rank, size) if problem]:
            raise QueueUnavailableError(problems[0])
        queue.connect()
        _from_each(setup, "", rank, size)
        return queue


@contextlib.contextmanager
def _private_folder(rank: int) -> Iterator[str]:
    folder = "" if rank else tempfile.mkdtemp(prefix="hpu-tp-")
    try:
        yield folder
    finally:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)


def _from_each(route: Route, text: str, rank: int, size: int) -> list[str]:
    texts = []
    for src in range(size):
        if src == rank:
            route.send(text.encode(), src)
        texts.append(text if src == rank else bytes(route.receive(src)).decode())
    return texts


def _close(context: Any, sockets: list[Any]) -> None:
    for opened in sockets:
        opened.close(_LINGER_MS)
    context.term()
