"""What `hpu-tp probe` found on one machine, and its file: one JSON object. docs/probe.md describes the format."""

import json
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from hpu_tp.analysis.events import Stack
from hpu_tp.analysis.rules import RULES
from hpu_tp.errors import InputError

FORMAT = "hpu_tp probe"
VERSION = 1
MAX_BYTES = 2**20
_REMEDY = "copy it again, or write a new one with hpu-tp probe"

Section = Literal["launches", "hazards", "isolation", "rules", "costs"]
Status = Literal["agrees", "not-shown", "skipped", "contradicts", "not-run"]
Figure = Annotated[float, Meta(ge=0, le=1e12)]


class Case(Struct, frozen=True, omit_defaults=True):
    """`rules` are those that this outcome switches off.

    "not-shown" is a hazard that did no harm, "skipped" does not apply to the machine, and "not-run" was never reached.
    """

    section: Section
    name: str
    predicted: str
    observed: str
    status: Status
    rules: tuple[str, ...] = ()
    detail: str = ""


class Costs(Struct, frozen=True):
    """Of the slowest rank, under HPU-graph replay. `break_us` is what a break before a small all-reduce adds."""

    launch_us: Figure | None = None
    break_us: Figure | None = None
    all_reduce_us: Figure | None = None
    copy_gb_per_s: Figure | None = None
    matmul_tflops: Figure | None = None


class Probe(Struct, frozen=True, kw_only=True):
    """`flags` holds only those that differ from their defaults."""

    format: str = FORMAT
    version: int = VERSION
    device: str
    torch_version: str
    world_size: int
    stack: Stack
    flags: dict[str, str]
    costs: Costs
    cases: Annotated[list[Case], Meta(min_length=1)]

    @property
    def emulated(self) -> bool:
        return is_emulated(self.stack)

    @property
    def failures(self) -> list[Case]:
        """A case that was never reached counts, so that a probe cut short vouches for nothing that it missed."""
        return [case for case in self.cases if case.status in ("contradicts", "not-run")]

    @property
    def contradicted_rules(self) -> frozenset[str]:
        return frozenset(rule for case in self.failures for rule in case.rules if rule in RULES)

    @property
    def isolation_holds(self) -> bool:
        """For any operand, as a step that is not traced needs it to. So it fails with any rule that isolates."""
        statuses = {case.status for case in self.cases if case.section == "isolation"} - {"skipped"}
        return statuses == {"agrees"} and all(RULES[rule].verdict != "isolate" for rule in self.contradicted_rules)


def is_emulated(stack: Stack) -> bool:
    return (stack.bridge_version or "").endswith("+emulated")


def load_probe(path: str | Path) -> Probe:
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"cannot read the probe {path} ({error.strerror}): give a file that hpu-tp probe wrote"
        ) from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB for a probe: give one from hpu-tp probe")
    if not data.strip():
        raise InputError(f"the probe {path} is empty: {_REMEDY}")
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the probe {path} is cut short or is not JSON ({error}): {_REMEDY}") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise InputError(f"{path} is not an hpu_tp probe: give a file that hpu-tp probe wrote")
    if fields.get("version") != VERSION:
        raise InputError(
            f"{path} has probe format {fields.get('version')!r:.20}, and this hpu_tp reads {VERSION}: "
            "upgrade hpu_tp, or run hpu-tp probe again"
        )
    try:
        probe = msgspec.convert(fields, Probe)
        msgspec.json.encode(probe)  # JSON can spell half a character, which nothing could print later.
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"the probe {path} is damaged ({error}): {_REMEDY}") from None
    return probe


def save_probe(probe: Probe, path: Path) -> None:
    """Readers see the old file or the whole new one."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(probe)) + b"\n")
        draft.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path} ({error.strerror}): free some space, or choose another file") from None
