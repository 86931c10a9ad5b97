"""Traces on disk: one file of JSON lines per rank. docs/tools.md describes the format."""

import codecs
import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Union

import msgspec

from hpu_tp.analysis import events as ev
from hpu_tp.errors import InputError

FORMAT = "hpu_tp trace"
MAX_EVENTS = 5_000_000
MAX_BYTES = 2**30
MAX_LINE_BYTES = 2**20
_HEADER_BYTES = 512
_FILE_NAME = re.compile(r"(rank|process)-\d+\.jsonl")
_ANY_EVENT: Any = Union[tuple(ev.Event.__subclasses__())]  # noqa: UP007
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class _FormatAndVersion(msgspec.Struct):
    format: str
    version: int


class Header(_FormatAndVersion, kw_only=True):
    """`events` is how many lines follow at least, so that a file cut at a line's end is noticed too."""

    format: str = FORMAT
    version: int = ev.VERSION
    rank: Annotated[int, msgspec.Meta(ge=0)]
    world_size: Annotated[int, msgspec.Meta(ge=1)]
    stack: ev.Stack
    from_start: bool
    started: ev.Microseconds = 0
    events: int = 0


class TraceWriter:
    """Leaves a readable file after every `append`, since a rank that hangs will be killed."""

    def __init__(self, path: Path, header: Header) -> None:
        self.path = path
        self._header = header
        self._encoder = msgspec.json.Encoder()
        self._file = path.open("wb")
        self._write_header()

    def append(self, events: list[ev.Event]) -> None:
        self._file.seek(0, os.SEEK_END)
        self._file.write(self._encoder.encode_lines(events))
        self._header.events += len(events)
        self._write_header()

    def give_rank(self, rank: int, world_size: int) -> None:
        self._header.rank, self._header.world_size = rank, world_size
        self._write_header()
        self.path = self.path.replace(self.path.with_name(f"rank-{rank}.jsonl"))

    def close(self) -> None:
        self._file.close()

    def _write_header(self) -> None:
        self._file.seek(0)
        self._file.write(self._encoder.encode(self._header).ljust(_HEADER_BYTES - 1) + b"\n")
        self._file.flush()


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot keep traces in {folder} ({error.strerror}): name another folder") from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"cannot keep traces in {folder} (it is not writable): name another folder")


def save_trace(trace: ev.Trace, folder: Path, started: ev.Microseconds = 0) -> Path:
    make_folder(folder)
    path = folder / f"rank-{trace.rank}.jsonl"
    try:
        with contextlib.closing(TraceWriter(path, Header(**_shared(trace), started=started))) as writer:
            writer.append(trace.events)
    except OSError as error:
        raise InputError(f"cannot write {path} ({error.strerror}): name another folder") from None
    return path


def trace_files(folder: Path) -> list[Path]:
    with _reading(folder):
        return sorted(file for file in folder.iterdir() if _FILE_NAME.fullmatch(file.name))


def load_traces(path: Path) -> list[ev.Trace]:
    """One trace file, or the ranks of the last run that wrote to a folder."""
    files = _last_run(path) if path.is_dir() else [path]
    headers = [_checked_header(file) for file in files]  # All of them, before any takes memory.
    return list(map(_load, files, headers))


def _last_run(folder: Path) -> list[Path]:
    headers = {}
    for path in trace_files(folder):
        with _reading(path), path.open("rb") as file:
            headers[path] = _read_header(path, file)
    if not headers:
        raise InputError(f"{folder} holds no trace: run a program that uses the hpu device with HPU_TP_TRACE={folder}")
    # A process that starts ranks is older than they are, so it loses to them here.
    newest = max(headers, key=lambda path: (headers[path].started, -headers[path].rank))
    if newest.name.startswith("process"):
        return [newest]
    last = headers[newest]
    ranks = [path for path, header in headers.items() if path.name.startswith("rank") and header.rank < last.world_size]
    for path in ranks:
        if (headers[path].world_size, headers[path].stack) != (last.world_size, last.stack):
            raise InputError(f"{path} and {newest} come from different runs: record again, into an empty folder")
    return sorted(ranks, key=lambda path: headers[path].rank)


def _checked_header(path: Path) -> Header:
    """Refuses a file that is past a limit, whatever its header claims, without holding more than a piece of it."""
    with _reading(path), path.open("rb") as file:
        header = _read_header(path, file)
        _check_size(path, path.stat().st_size, header.events)
        lines = 0
        for piece in _pieces(path, file):
            lines += piece.count(b"\n")
            _check_size(path, file.tell(), lines)
    return header


def _pieces(path: Path, file: BinaryIO) -> Iterator[bytes]:
    """Each holds whole lines, except perhaps the last."""
    while piece := file.read(MAX_LINE_BYTES):
        rest = file.readline(MAX_LINE_BYTES)
        if len(rest) == MAX_LINE_BYTES:
            raise InputError(f"{path} has a line over the limit of {MAX_LINE_BYTES >> 20} MiB: copy or record it again")
        yield piece + rest


def _load(path: Path, header: Header) -> ev.Trace:
    events: list[ev.Event] = []
    decoder = msgspec.json.Decoder(_ANY_EVENT)
    unfinished = b""
    with _reading(path), path.open("rb") as file:
        _read_header(path, file)
        for piece in _pieces(path, file):
            lines, _, unfinished = (unfinished + piece).rpartition(b"\n")
            events += decoder.decode_lines(lines)
            _check_size(path, 0, len(events))
        if len(events) < header.events:  # Otherwise it is part of a line, from a rank that was killed.
            events += decoder.decode_lines(unfinished)
    if len(events) < header.events:
        raise InputError(f"the trace {path} is cut short, at {len(events)} of {header.events} events: copy it again")
    locations = sum(type(event) is ev.Location for event in events)
    if not all(0 <= getattr(event, "at", 0) < locations for event in events):
        raise InputError(f"the trace {path} is damaged (it lacks source locations): copy or record it again")
    return ev.Trace(**_shared(header), events=_with_gaps(events) if header.version == 1 else events)


def _shared(source: Header | ev.Trace) -> dict[str, Any]:
    return {name: getattr(source, name) for name in ("version", "rank", "world_size", "stack", "from_start")}


def _with_gaps(events: list[ev.Event]) -> list[ev.Event]:
    """Version 1 marked no gaps. Weights come up in a module's first call, so a later unseen matrix is a result."""
    marked: list[ev.Event] = []
    called: set[str] = set()
    is_repeat = unseen = False
    for event in events:
        if type(event) is ev.Step:
            is_repeat = event.label in called
            called.add(event.label)
        elif type(event) is ev.Unseen and is_repeat and event.may_be_permuted:
            unseen = True
        elif unseen and (at := getattr(event, "at", None)) is not None:
            if type(event) is not ev.Gap:
                marked.append(ev.Gap(ev.UNSEEN_RESULT, 0, at))
            unseen = False
        marked.append(event)
    return marked


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read the trace {path} ({error.strerror}): check the path") from None
    except _UNREADABLE as error:
        raise InputError(f"the trace {path} is damaged ({error}): copy or record it again") from None


def _check_size(path: Path, size: int, events: int) -> None:
    if size > MAX_BYTES or events > MAX_EVENTS:
        raise InputError(
            f"{path} is over the limit of {MAX_EVENTS:,} events or {MAX_BYTES >> 30} GiB: record fewer steps"
        )


def _read_header(path: Path, file: BinaryIO) -> Header:
    line = file.readline(4 * _HEADER_BYTES).removeprefix(codecs.BOM_UTF8)
    try:
        signature = msgspec.json.decode(line, type=_FormatAndVersion)
    except _UNREADABLE:
        signature = None
    if signature is None or signature.format != FORMAT:
        raise InputError(
            f"{path} is not an hpu_tp trace, or its first line is damaged: pass a file that HPU_TP_TRACE wrote"
        )
    if not 1 <= signature.version <= ev.VERSION:
        raise InputError(
            f"{path} has trace format {signature.version}, and this hpu_tp reads up to {ev.VERSION}: upgrade hpu_tp"
        )
    return msgspec.json.decode(line, type=Header)
