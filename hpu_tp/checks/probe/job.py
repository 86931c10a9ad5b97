"""What the probe and its ranks tell each other, through files in one folder. It imports no torch."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from hpu_tp.analysis.events import Stack
from hpu_tp.plans.probe_file import Section

Setup = Literal["plain", "counting", "signalled"]
# The bridge reads its flags once, so each setup needs its own processes. Counting calls into Python at every launch,
# which would add to the times and could hide a race.
SETUPS: dict[Setup, dict[str, str]] = {
    "plain": {"PT_HPU_ENABLE_CACHE_METRICS": "0"},
    "counting": {"PT_HPU_ENABLE_CACHE_METRICS": "1"},
    "signalled": {"PT_HPU_ENABLE_CACHE_METRICS": "0", "PT_HPU_ENABLE_SFG": "1"},
}
RIGHT = "right"


class Heading(Struct, frozen=True):
    """A case that `must_hold` contradicts the model if it fails, and then switches off its `rules`."""

    section: Section
    name: str
    predicted: str = RIGHT
    must_hold: bool = True
    rules: tuple[str, ...] = ()
    setup: Setup = "plain"

    @property
    def key(self) -> str:
        return f"{self.section}: {self.name}"


class Seen(Struct, frozen=True, tag=True):
    """One rank's outcome of one case. A rank with nothing to say leaves `observed` empty."""

    observed: str
    ok: bool = True
    detail: str = ""
    skipped: bool = False
    spares_rules: bool = False
    figures: dict[str, float] = {}
    key: str = ""


class Check(NamedTuple):
    heading: Heading
    run: Callable[[], Seen]


class Started(Struct, frozen=True, tag=True):
    """`headings` lists the cases of every setup."""

    device: str
    torch_version: str
    stack: Stack
    headings: list[Heading]


class Raised(Struct, frozen=True, tag=True):
    """Only the type of the error, since its message may hold a path or a host's name."""

    error: str


Record = Started | Seen | Raised


class Job(Struct, frozen=True):
    setup: Setup
    done: list[str]

    def remaining(self, headings: list[Heading]) -> list[Heading]:
        """In the order of running. The cases that are meant to do harm come last, where they can spoil no others."""
        left = [heading for heading in headings if heading.setup == self.setup and heading.key not in self.done]
        return sorted(left, key=lambda heading: heading.section == "hazards" and not heading.must_hold)


def write_job(folder: Path, job: Job) -> None:
    (folder / "job.json").write_bytes(msgspec.json.encode(job))


def read_job(folder: Path) -> Job:
    return msgspec.json.decode((folder / "job.json").read_bytes(), type=Job)


def write_record(folder: Path, rank: int, record: Record) -> None:
    with (folder / f"{rank}.jsonl").open("ab") as file:
        file.write(msgspec.json.encode(record) + b"\n")


def read_records(folder: Path, rank: int) -> list[Record]:
    path = folder / f"{rank}.jsonl"
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []  # The last line may be half written.
    return list(map(msgspec.json.Decoder(Record).decode, lines))
