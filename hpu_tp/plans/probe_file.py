"""What `hpu-tp probe` found on one machine, and its file: one JSON object. docs/tools.md describes the format."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from hpu_tp.analysis.costs import Costs
from hpu_tp.analysis.events import Stack
from hpu_tp.analysis.rules import RULES
from hpu_tp.plans.documents import Document
from hpu_tp.version import is_emulated

FORMAT = "hpu_tp probe"
VERSION = 1
MAX_BYTES = 2**20

Section = Literal["launches", "hazards", "isolation", "rules", "costs"]
Status = Literal["agrees", "not-shown", "skipped", "contradicts", "not-run"]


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
        return is_emulated(self.stack.bridge_version)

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


_PROBES = Document(Probe, "probe", "hpu-tp probe", VERSION, MAX_BYTES)
load_probe, save_probe = _PROBES.load, _PROBES.save
