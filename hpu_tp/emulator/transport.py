"""The wire between ranks: bytes over gloo."""

import contextlib
import ctypes
import os
import struct
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from hpu_tp.errors import HpuTpError

# A message opens with a label and its length, so that ranks that disagree get an error where gloo would abort them.
_HEADER = struct.Struct("120sQ")
_INLINE_BYTES = 16384
COLLECTIVES, BARRIERS, _FIRST_USER_TAG = 0, 1, 2


def connect(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.ProcessGroupGloo:
    """A gloo backend whose threads never preempt the program's.

    When ranks outnumber cores, gloo's socket thread otherwise spins on a lock held by the thread it just preempted.
    """

    def in_batch_thread() -> dist.ProcessGroupGloo:
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has the policy. New threads inherit it.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        return dist.ProcessGroupGloo(store, rank, size, timeout)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(in_batch_thread).result()


class GlooWire:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self.rank, self.size = rank, size
        self.timeout = timeout
        self._gloo: Any = connect(store, rank, size, timeout)

    def swap(self, label: str, parts: Sequence[bytes], channel: int = COLLECTIVES) -> list[bytes]:
        """Sends `parts[r]` to each rank r, which must call this with the same label. Gives what each rank sent here."""
        peers = [peer for peer in range(self.size) if peer != self.rank]
        arrivals = {peer: self._receive(label, peer, channel) for peer in peers}
        departures = [self._send(label, parts[peer], peer, channel) for peer in peers]
        received = [arrivals[peer]() if peer != self.rank else parts[peer] for peer in range(self.size)]
        for departed in departures:
            departed()
        return received

    def send(self, label: str, payload: bytes, peer: int, tag: int) -> Callable[[], None]:
        return self._send(label, payload, peer, _FIRST_USER_TAG + tag)

    def receive(self, label: str, peer: int, tag: int, size: int) -> Callable[[], bytes]:
        return self._receive(label, peer, _FIRST_USER_TAG + tag, size)

    def _send(self, label: str, payload: bytes, peer: int, channel: int) -> Callable[[], None]:
        frames = [_HEADER.pack(label.encode(), len(payload)) + payload[:_INLINE_BYTES], payload[_INLINE_BYTES:]]
        works = [
            self._gloo.send([torch.frombuffer(bytearray(frame), dtype=torch.uint8)], peer, 2 * channel + index)
            for index, frame in enumerate(frames)
            if frame
        ]

        def finish() -> None:
            for work in works:
                self._wait(work, label, peer)

        return finish

    def _receive(self, label: str, peer: int, channel: int, expected: int = 0) -> Callable[[], bytes]:
        def post(size: int, index: int) -> tuple[torch.Tensor, dist.Work]:
            frame = torch.empty(size, dtype=torch.uint8)
            return frame, self._gloo.recv([frame], peer, 2 * channel + index)

        head, head_work = post(_HEADER.size + _INLINE_BYTES, 0)
        # A receive that knows its size is ready for the rest at once, so its sender need not wait for `finish`.
        early_tail = post(expected - _INLINE_BYTES, 1) if expected > _INLINE_BYTES else None

        def finish() -> bytes:
            self._wait(head_work, label, peer)
            theirs, size = _HEADER.unpack(ctypes.string_at(head.data_ptr(), _HEADER.size))
            if (theirs := theirs.rstrip(b"\0").decode()) != label:
                raise HpuTpError(f"the ranks disagree: rank {self.rank} ran {label}, but rank {peer} ran {theirs}")
            payload = ctypes.string_at(head.data_ptr() + _HEADER.size, min(size, _INLINE_BYTES))
            if size <= _INLINE_BYTES:
                return payload
            tail, tail_work = early_tail or post(size - _INLINE_BYTES, 1)
            self._wait(tail_work, label, peer)
            return payload + to_bytes(tail)

        return finish

    def _wait(self, work: dist.Work, label: str, peer: int) -> None:
        try:
            work.wait(self.timeout)
        except RuntimeError as error:
            cause = f"did not answer within {self.timeout}" if "Timed out" in str(error) else "is gone"
            raise HpuTpError(f"rank {self.rank} waited in {label} for rank {peer}, which {cause}") from error


def to_bytes(tensor: torch.Tensor) -> bytes:
    tensor = tensor.contiguous()
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def from_bytes(payload: bytes, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(bytearray(payload), dtype=dtype) if payload else torch.empty(0, dtype=dtype)
