"""The ways that a message of bytes gets from one rank to the rest of its group, and the choice between them."""

import functools
import logging
import statistics
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from hpu_tp.collectives.transport import Transport
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.settings import Settings

_log = logging.getLogger(__name__)
_LENGTH_BYTES = 8
_SMALLEST_FRAME, _LARGEST_FRAME = 2**12, 2**18
_TIMED_MESSAGE = bytes(2048)
_TIMED_ROUNDS = 15


class Route(Protocol):
    def send(self, message: bytes, src: int) -> None: ...
    def receive(self, src: int) -> bytes | bytearray | memoryview: ...


class Framed:
    """Messages over a broadcast of fixed size. The first frame has room for as much as the last message held, so a
    second broadcast is rare, where sending the length first would always take two."""

    def __init__(self, broadcast: Callable[[Tensor, int], None], device: str = "cpu") -> None:
        self.broadcast, self._device = broadcast, device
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


class Routes:
    """Each route opens at its first use, which all ranks of the group reach together."""

    def __init__(self, group: dist.ProcessGroup, transport: Transport, settings: Settings) -> None:
        self._group, self._transport, self._settings = group, transport, settings
        self.name: str = "gloo" if settings.mode == "off" else settings.broadcast or "gloo"
        self.seconds: dict[str, float] = {}

    @functools.cached_property
    def chosen(self) -> Route:
        if self.name not in ("queue", "auto"):
            return self.gloo if self.name == "gloo" else self._device()
        from hpu_tp.collectives.scheduling.routes_queue import QueueUnavailableError, open_queue

        routes: dict[str, Route] = {"gloo": self.gloo}
        try:
            routes["queue"] = open_queue(
                self.gloo, self._group.rank(), self._group.size(), self._settings.broadcast_timeout
            )
        except QueueUnavailableError as error:
            if self.name == "queue":
                raise InputError(f"HPU_TP_BROADCAST=queue cannot work, as {error}, or use gloo") from None
        if self.name == "auto":
            if self._has_device():
                routes["device"] = self._device()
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

    def _has_device(self) -> bool:
        return "hccl" in dist.get_backend(self._group)

    def _device(self) -> Route:
        return Framed(self._transport.broadcast, "hpu" if self._has_device() else "cpu")

    def _fastest(self, routes: dict[str, Route]) -> str:
        """Rank 0's times decide, since ranks on different routes would wait for each other."""
        self.seconds = {name: self._time(route) for name, route in routes.items()}
        if self._group.rank():
            return bytes(self.gloo.receive(0)).decode()
        name = min(self.seconds, key=self.seconds.__getitem__)
        self.gloo.send(name.encode(), 0)
        times = ", ".join(f"{route} {seconds * 1e6:.0f} us" for route, seconds in self.seconds.items())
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
    try:
        if backend.rank() == src:
            works = [backend.send([x], peer, 0) for peer in range(backend.size()) if peer != src]
        else:
            works = [backend.recv([x], src, 0)]
        for work in works:
            work.wait()
    except RuntimeError as error:
        raise gave_up(src, seconds) from error


def gave_up(src: int, seconds: float) -> HpuTpError:
    return HpuTpError(
        f"broadcast_dict from rank {src} failed: a rank has ended, or did not call it within {seconds:g} s. "
        "Call it on every rank with the same src, or raise HPU_TP_BROADCAST_TIMEOUT"
    )
