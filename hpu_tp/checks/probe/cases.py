"""The probe's cases, and what its ranks report of them. It imports no torch."""

from collections.abc import Callable
from typing import Literal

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


Experiment = tuple[Heading, Callable[[], Seen]]


class Started(Struct, frozen=True, tag=True):
    """`headings` lists the cases of every setup."""

    device: str
    torch_version: str
    stack: Stack
    headings: list[Heading]


class ProbeRequest(Struct, frozen=True):
    setup: Setup
    done: list[str]

    def remaining(self, headings: list[Heading]) -> list[Heading]:
        """In the order of running. The cases that are meant to do harm come last, where they can spoil no others."""
        left = [heading for heading in headings if heading.setup == self.setup and heading.key not in self.done]
        return sorted(left, key=lambda heading: heading.section == "hazards" and not heading.must_hold)
