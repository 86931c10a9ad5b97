"""A rank's latest collectives, in a mapped file that can be read when the rank is stuck, stopped or dead."""

import contextlib
import enum
import itertools
import mmap
import os
import struct
import threading
import time
from pathlib import Path

import msgspec

# A lazy host runs hundreds of collectives ahead of its device, so a hang can surface long after its cause.
KEPT_ENTRIES = 4096
_SLOT_BYTES = 512
_MAX_GROUPS = 1024
_BEAT, _PID, _THREAD, _CAPTURES, _COUNTS = range(5)
_HEADER_BYTES = 8 * (_COUNTS + _MAX_GROUPS)
_SLOT_PREFIX = struct.Struct("BH")  # The stage, and the size of what follows.
_Stored = tuple[int, int, int, str, str, tuple[int, ...], str, float]  # The group's index, and the rest of an Entry.


class Stage(enum.IntEnum):
    """How far the host has taken a collective. What the device has done cannot be seen without a sync."""

    CALLED = 1
    RETURNED = 2
    WAITING = 3
    WAITED = 4
    FAILED = 5
    FLUSHED = 6  # Lazy and not waited for, but a later break launched it.
    DROPPED = 7  # Lazy, and both its result and its Work were released before any break.


class Group(msgspec.Struct, frozen=True):
    """Equal on all its members."""

    name: str
    members: tuple[int, ...]
    backend: str
    lazy: bool


class Entry(msgspec.Struct, frozen=True):
    stage: Stage
    group: Group
    order: int
    """Its place among all of this rank's entries, from 0."""
    number: int
    """Its place in the group's sequence, from 1. Sends and receives are in no sequence, and have 0."""
    kind: str
    dtype: str
    shape: tuple[int, ...]
    site: str
    time: float


class Record(msgspec.Struct, frozen=True):
    """What a journal held at one moment."""

    thread: int = 0
    captures: int = 0
    counts: dict[Group, int] = {}
    entries: tuple[Entry, ...] = ()


class Journal:
    """The writing end. Writes are stores to memory: no system call, and no lock for a stuck thread to hold."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._groups_path = folder / f"{rank}.groups"
        self._groups_path.touch()
        self._indices: dict[Group, int] = {}
        self._orders = itertools.count()
        self._latest = 0
        self._encode = msgspec.msgpack.Encoder().encode
        draft = folder / f"{rank}.draft"
        with draft.open("w+b") as file:
            file.truncate(_HEADER_BYTES + KEPT_ENTRIES * _SLOT_BYTES)
            self._map = mmap.mmap(file.fileno(), 0)
        self._header = memoryview(self._map)[:_HEADER_BYTES].cast("Q")
        self._header[_PID] = os.getpid()
        self._header[_THREAD] = threading.get_ident()
        draft.rename(folder / f"{rank}.journal")

    def beat(self) -> None:
        """Shows the supervisor that this rank makes progress."""
        self._header[_BEAT] += 1

    def count_capture(self) -> None:
        self._header[_CAPTURES] += 1

    def index(self, group: Group) -> int | None:
        """The group's index, or None once too many groups have been made."""
        if group not in self._indices and len(self._indices) < _MAX_GROUPS:
            with self._groups_path.open("ab") as file:
                file.write(msgspec.json.encode(group) + b"\n")
            self._indices[group] = len(self._indices)
        return self._indices.get(group)

    def add(self, group: int, kind: str, dtype: str, shape: tuple[int, ...], site: str, *, in_sequence: bool) -> int:
        """Writes an entry at the stage CALLED and returns its order."""
        order = next(self._orders)
        number = self._header[_COUNTS + group] + 1 if in_sequence else 0
        short_site = site.encode(errors="replace")[-300:].decode(errors="ignore")
        data = self._encode((group, order, number, kind, dtype, shape[:12], short_site, time.monotonic()))
        start = _slot(order)
        self._map[start] = 0
        self._map[start + _SLOT_PREFIX.size : start + _SLOT_PREFIX.size + len(data)] = data
        _SLOT_PREFIX.pack_into(self._map, start, Stage.CALLED, len(data))
        if in_sequence:
            self._header[_COUNTS + group] = number
        self._header[_THREAD] = threading.get_ident()
        self._latest = order
        self.beat()
        return order

    def advance(self, order: int, stage: Stage) -> None:
        if self._latest - order < KEPT_ENTRIES:
            self._map[_slot(order)] = stage
        self.beat()


def _slot(order: int) -> int:
    return _HEADER_BYTES + order % KEPT_ENTRIES * _SLOT_BYTES


def read_pulses(folder: Path) -> dict[int, tuple[int, int]]:
    """By rank, its process id and a number that grows while it makes progress."""
    pulses = {}
    for path in folder.glob("*.journal"):
        with path.open("rb", buffering=0) as file:
            header = memoryview(file.read(8 * _COUNTS)).cast("Q")
        pulses[int(path.stem)] = (header[_PID], header[_BEAT])
    return pulses


def read_record(folder: Path, rank: int) -> Record:
    data = (folder / f"{rank}.journal").read_bytes()
    *lines, _unfinished = (folder / f"{rank}.groups").read_bytes().split(b"\n")
    groups = [msgspec.json.decode(line, type=Group) for line in lines]
    header = memoryview(data)[:_HEADER_BYTES].cast("Q")
    entries = []
    for start in range(_HEADER_BYTES, len(data), _SLOT_BYTES):
        stage, size = _SLOT_PREFIX.unpack_from(data, start)
        if stage:
            with contextlib.suppress(msgspec.DecodeError):  # A running rank was writing this slot.
                body = start + _SLOT_PREFIX.size
                stored: _Stored = msgspec.msgpack.decode(data[body : body + size], type=_Stored)
                entries.append(Entry(Stage(stage), groups[stored[0]], *stored[1:]))
    counts = {group: header[_COUNTS + index] for index, group in enumerate(groups)}
    entries.sort(key=lambda entry: entry.order)
    return Record(header[_THREAD], header[_CAPTURES], counts, tuple(entries))
