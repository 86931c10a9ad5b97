"""The ways that a message of bytes gets from one rank to the rest of its group, and the choice between them.

On each of them the sender waits for every receiver. A message that could wait in a queue for a rank that skipped its
call would be taken for the next one.
"""

import contextlib
import functools
import importlib.util
import logging
import os
import secrets
import statistics
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hpu_tp.collectives.metadata_format import Route
from hpu_tp.collectives.transport import Tally, Transport
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.settings import Settings

_log = logging.getLogger(__name__)
_LENGTH_BYTES = 8
_SMALLEST_FRAME, _LARGEST_FRAME = 2**12, 2**18
_TIMED_MESSAGE = bytes(2048)
_TIMED_ROUNDS = 15
_LINGER_MS = 10_000  # How long a sender that ends waits for its last messages to leave.
_LONGEST_MS = 2**31 - 1


class Framed:
    """Messages over a broadcast of fixed size. The first frame has room for as much as the last message held, so a
    second broadcast is rare, where sending the length first would always take two."""

    def __init__(self, broadcast: Callable[[Tensor, int], None], device: str = "cpu") -> None:
        self.broadcast = broadcast
        self._device = device
        self._frame = _SMALLEST_FRAME

    def send(self, message: bytes, src: int) -> None:
        data = bytearray(len(message).to_bytes(_LENGTH_BYTES, "little"))
        data += message
        data += bytes(max(self._frame - len(data), len(data) % 2))  # HCCL moves bytes in pairs.
        frames = torch.frombuffer(data, dtype=torch.uint8)
        self.broadcast(frames[: self._frame].to(self._device), src)
        if len(data) > self._frame:
            self.broadcast(frames[self._frame :].to(self._device), src)
        self._fit(len(message))

    def receive(self, src: int) -> memoryview:
        data = self._receive(self._frame, src)
        end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
        if end > self._frame:
            data = data + self._receive(end + end % 2 - self._frame, src)
        self._fit(end - _LENGTH_BYTES)
        return memoryview(data)[_LENGTH_BYTES:end]

    def _receive(self, count: int, src: int) -> bytearray:
        data = bytearray(count)
        on_host = torch.frombuffer(data, dtype=torch.uint8)
        frame = on_host if self._device == "cpu" else torch.empty(count, dtype=torch.uint8, device=self._device)
        self.broadcast(frame, src)
        if frame is not on_host:
            on_host.copy_(frame.cpu())
        return data

    def _fit(self, length: int) -> None:
        # Powers of two, because the device compiles a graph for each size.
        self._frame = min(max(_SMALLEST_FRAME, 1 << (length + _LENGTH_BYTES).bit_length()), _LARGEST_FRAME)


class _AfterRollCall:
    """The device would pair a broadcast with whichever collective another rank is in, so the ranks first meet."""

    def __init__(self, roll_call: Callable[[Tensor, int], None], tally: Tally, route: Route) -> None:
        self._roll_call = roll_call
        self._tally = tally
        self._route = route

    def send(self, message: bytes, src: int) -> None:
        self._meet(src)
        self._route.send(message, src)

    def receive(self, src: int) -> bytes | bytearray | memoryview:
        self._meet(src)
        return self._route.receive(src)

    def _meet(self, src: int) -> None:
        position = torch.tensor([self._tally.count], device="cpu")
        self._roll_call(position, src)
        require_in_step(self._tally.count, int(position), src)


def require_in_step(own_position: int, senders_position: int, src: int) -> None:
    if own_position != senders_position:
        raise HpuTpError(
            f"this rank is out of step with rank {src}: it waits for a dict after {own_position} collectives, and got "
            f"one that was sent after {senders_position}. Make the same calls in the same order on every rank, "
            "and compile the same ones"
        )


class _Queue:
    """ZeroMQ over ipc, with one queue for each ordered pair of ranks, so that no message overtakes another's.

    Linux's abstract sockets have no file that a killed rank could leave. Nor have they permissions, so each inbox
    admits only this user, and no outbox connects again to a name that somebody else may have taken over.
    """

    def __init__(self, name: str, rank: int, size: int, seconds: float) -> None:
        import zmq

        self._zmq = zmq
        self._address = f"ipc://@hpu-tp-{name}"
        self._rank = rank
        self._seconds = seconds
        self._peers = [peer for peer in range(size) if peer != rank]
        self._failure: HpuTpError | None = None
        context: Any = zmq.Context()
        context.rcvtimeo = context.sndtimeo = min(int(seconds * 1000), _LONGEST_MS)
        context.reconnect_ivl = -1
        self._inboxes = {peer: context.socket(zmq.PULL) for peer in self._peers}
        self._outboxes = {peer: context.socket(zmq.PUSH) for peer in self._peers}
        weakref.finalize(self, _close, context, [*self._inboxes.values(), *self._outboxes.values()])
        try:
            for peer, inbox in self._inboxes.items():
                inbox.setsockopt(zmq.IPC_FILTER_UID, os.geteuid())
                inbox.bind(f"{self._address}-{peer}-{rank}")
        except zmq.ZMQError as error:
            raise OSError(str(error)) from error

    def connect(self) -> None:
        """Returns once every peer has reached this rank."""
        for peer, outbox in self._outboxes.items():
            outbox.connect(f"{self._address}-{self._rank}-{peer}")
            self._exchange(outbox.send, peer, peer, b"")
        for peer in self._peers:
            self._take(peer, peer)

    def send(self, message: bytes, src: int) -> None:
        for peer in self._peers:
            self._take(peer, src)
        for peer, outbox in self._outboxes.items():
            self._exchange(outbox.send, peer, src, message)

    def receive(self, src: int) -> bytes:
        self._exchange(self._outboxes[src].send, src, src, b"")  # Ready.
        if message := self._take(src, src):
            return message
        self._failure = HpuTpError(f"rank {src} is itself waiting for a dict from this rank: pass the same src on all")
        raise self._failure

    def _take(self, peer: int, src: int) -> bytes:
        return self._exchange(self._inboxes[peer].recv, peer, src)

    def _exchange(self, call: Callable[..., bytes], peer: int, src: int, *message: bytes) -> bytes:
        """After one failure nobody knows what the queues hold, so every later call fails too."""
        if self._failure is None:
            with contextlib.suppress(self._zmq.Again):
                return call(*message)
            self._failure = _gave_up(src, peer, self._seconds)
        raise self._failure


def _network() -> str:
    """Equal for processes that can reach each other's abstract sockets. Empty where there are none."""
    with contextlib.suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text()} {Path('/proc/self/ns/net').readlink()}"
    return ""


def _close(context: Any, sockets: list[Any]) -> None:
    for opened in sockets:
        opened.close(_LINGER_MS)
    context.term()


class Routes:
    """Each route opens at its first use, which all ranks of the group reach together."""

    def __init__(self, group: dist.ProcessGroup, transport: Transport, settings: Settings) -> None:
        self._group = group
        self._transport = transport
        self._settings = settings
        self.name: str = (settings.broadcast or "gloo") if transport.overlaps else "gloo"

    @functools.cached_property
    def chosen(self) -> Route:
        if self.name == "gloo":
            return self.gloo
        if self.name == "device":
            device = "hpu" if "hccl" in dist.get_backend(self._group) else "cpu"
            return _AfterRollCall(self.gloo.broadcast, self._transport.tally, Framed(self._transport.broadcast, device))
        queue = self._open_queue()
        if isinstance(queue, str):
            if self.name == "queue":
                raise InputError(f"HPU_TP_BROADCAST=queue cannot work, as {queue}, or use gloo")
            self.name = "gloo"
            return self.gloo
        routes: dict[str, Route] = {"gloo": self.gloo, "queue": queue}  # The device route needs gloo's time too.
        if self.name == "auto":
            self.name = self._fastest(routes)
        return routes[self.name]

    @functools.cached_property
    def gloo(self) -> Framed:
        """On a gloo group of its own: torch's `new_group` would need the ranks outside this group to take part."""
        timeout = timedelta(seconds=self._settings.broadcast_timeout)
        group_store = dist.distributed_c10d._get_process_group_store(self._group)
        # A rank's nth route on this group meets the nth of each other rank.
        number = group_store.add(f"hpu_tp/routes/opened/{self._group.rank()}", 1)
        store = dist.PrefixStore(f"hpu_tp/routes/{number}", group_store)
        try:
            backend: Any = dist.ProcessGroupGloo(store, self._group.rank(), self._group.size(), timeout)
        except RuntimeError as error:
            raise HpuTpError(f"not every rank called broadcast_dict: call it on all of the group ({error})") from error
        return Framed(functools.partial(_broadcast_directly, backend, self._settings.broadcast_timeout))

    def _open_queue(self) -> _Queue | str:
        """The queue, or else on all ranks the same reason why there is none."""
        rank = self._group.rank()
        size = self._group.size()
        problem = ""
        name, _, network = self._from_each(f"{secrets.token_hex(8)} {_network()}")[0].partition(" ")
        if importlib.util.find_spec("zmq") is None:
            problem = f"rank {rank} has no pyzmq: install hpu-tp[queue]"
        elif not network or network != _network():
            problem = f"rank {rank} does not share a Linux host and its network namespace with rank 0: run them in one"
        else:
            try:
                queue = _Queue(name, rank, size, self._settings.broadcast_timeout)
            except OSError as error:
                problem = f"rank {rank} cannot open a socket ({error}): allow Unix sockets"
        if problem := next(filter(None, self._from_each(problem)), ""):
            return problem
        queue.connect()
        return queue

    def _from_each(self, text: str) -> list[str]:
        texts = []
        for src in range(self._group.size()):
            if src == self._group.rank():
                self.gloo.send(text.encode(), src)
            texts.append(text if src == self._group.rank() else bytes(self.gloo.receive(src)).decode())
        return texts

    def _fastest(self, routes: dict[str, Route]) -> str:
        """Rank 0's times decide, since ranks on different routes would wait for each other."""
        seconds = {name: self._time(route) for name, route in routes.items()}
        name = self._from_each(min(seconds, key=seconds.__getitem__))[0]
        if self._group.rank() == 0:
            times = ", ".join(f"{route} {taken * 1e6:.0f} us" for route, taken in seconds.items())
            _log.info("broadcast_dict takes the %s route (%s)", name, times)
        return name

    def _time(self, route: Route) -> float:
        """Half of a round trip, because a send may return before anything has arrived."""
        times = []
        for _ in range(_TIMED_ROUNDS):
            start = time.perf_counter()
            for src in (0, self._group.size() - 1):
                if src == self._group.rank():
                    route.send(_TIMED_MESSAGE, src)
                else:
                    route.receive(src)
            times.append(time.perf_counter() - start)
        return statistics.median(times) / 2


def _broadcast_directly(backend: Any, seconds: float, x: Tensor, src: int) -> None:
    """gloo's own broadcast goes through a worker thread, which is slower, and can abort a process that is ending."""
    peer = src
    works = {}
    try:
        if backend.rank() != src:
            works[src] = backend.recv([x], src, 0)
        else:
            for peer in set(range(backend.size())) - {src}:
                works[peer] = backend.send([x], peer, 0)
        for peer in works:
            works[peer].wait()
    except RuntimeError as error:
        raise _gave_up(src, peer, seconds) from error


def _gave_up(src: int, peer: int, seconds: float) -> HpuTpError:
    return HpuTpError(
        f"broadcast_dict from rank {src} failed: rank {peer} has ended, or did not call it within {seconds:g} s. "
        "Call it on every rank with the same src, or raise HPU_TP_BROADCAST_TIMEOUT"
    )
