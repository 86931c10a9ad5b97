"""Traces on disk: one file of JSON lines per rank. docs/traces.md describes the format."""

import codecs
import re
from pathlib import Path

import msgspec

from hpu_tp.analysis import events as ev
from hpu_tp.errors import InputError

FORMAT = "hpu_tp trace"
VERSION = 1
MAX_EVENTS = 5_000_000
MAX_BYTES = 2**30
_HEADER_BYTES = 512


class _Signature(msgspec.Struct):
    format: str
    version: int


class Header(_Signature, kw_only=True):
    """`events` is how many lines follow at least, so that a file cut at a line's end is noticed too."""

    format: str = FORMAT
    version: int = VERSION
    rank: int
    world_size: int
    stack: ev.Stack
    from_start: bool
    events: int = 0


class TraceWriter:
    """Leaves a readable file after every `append`, since a rank that hangs will be killed."""

    def __init__(self, path: Path, header: Header) -> None:
        self._header = header
        self._encoder = msgspec.json.Encoder()
        self._file = path.open("wb", buffering=0)
        self._write_header()

    def append(self, events: list[ev.Event]) -> None:
        self._file.seek(0, 2)
        self._file.write(self._encoder.encode_lines(events))
        self._header.events += len(events)
        self._write_header()

    def close(self) -> None:
        self._file.close()

    def _write_header(self) -> None:
        self._file.seek(0)
        self._file.write(self._encoder.encode(self._header).ljust(_HEADER_BYTES - 1) + b"\n")


def file_name(rank: int) -> str:
    return f"rank-{rank}.jsonl"


def save_trace(trace: ev.Trace, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    header = Header(rank=trace.rank, world_size=trace.world_size, stack=trace.stack, from_start=trace.from_start)
    writer = TraceWriter(folder / file_name(trace.rank), header)
    writer.append(trace.events)
    writer.close()
    return folder / file_name(trace.rank)


def load_traces(path: Path) -> list[ev.Trace]:
    """One trace file, or the ranks of the last run that wrote to a folder."""
    if not path.is_dir():
        return [load_trace(path)]
    files = [file for file in path.iterdir() if re.fullmatch(r"rank-\d+\.jsonl", file.name)]
    files = sorted(files or path.glob("process-*.jsonl"), key=lambda file: (len(file.name), file.name))
    if not files:
        raise InputError(f"{path} holds no trace: run a program that uses the hpu device with HPU_TP_TRACE={path}")
    first = load_trace(files[0])
    traces = [first, *map(load_trace, files[1 : first.world_size])]
    for file, trace in zip(files, traces, strict=False):
        if (trace.world_size, trace.stack) != (first.world_size, first.stack):
            raise InputError(f"{file} and {files[0]} come from different runs: record again, into an empty folder")
    return traces


def load_trace(path: Path) -> ev.Trace:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_BYTES >> 30} GiB for a trace: record fewer steps")
        with path.open("rb") as file:
            header = _read_header(path, file.readline(4 * _HEADER_BYTES).removeprefix(codecs.BOM_UTF8))
            events = msgspec.json.Decoder(ev.Event).decode_lines(file.read())
    except OSError as error:
        raise InputError(f"cannot read the trace {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"the trace {path} is damaged ({error}): copy or record it again") from None
    if len(events) < header.events:
        raise InputError(f"the trace {path} is cut short, at {len(events)} of {header.events} events: copy it again")
    locations = sum(type(event) is ev.Location for event in events)
    if not locations or not all(0 <= getattr(event, "at", 0) < locations for event in events):
        raise InputError(f"the trace {path} is damaged (it lacks source locations): copy or record it again")
    return ev.Trace(
        rank=header.rank, world_size=header.world_size, stack=header.stack, from_start=header.from_start, events=events
    )


def _read_header(path: Path, line: bytes) -> Header:
    try:
        signature = msgspec.json.decode(line, type=_Signature)
    except msgspec.DecodeError:
        signature = None
    if signature is None or signature.format != FORMAT:
        raise InputError(
            f"{path} is not an hpu_tp trace, or its first line is damaged: pass a file that HPU_TP_TRACE wrote"
        )
    if signature.version != VERSION:
        raise InputError(
            f"{path} has trace format {signature.version}, and this hpu_tp reads {VERSION}: upgrade hpu_tp"
        )
    return msgspec.json.decode(line, type=Header)
