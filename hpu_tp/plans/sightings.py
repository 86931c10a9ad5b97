"""What ranks tell `verify` and `tune` about a run: the stack, the models and the sites that they met."""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec import Struct

from hpu_tp.analysis.rules import Verdict
from hpu_tp.plans.plan import PlanStack

# Not settings: only `verify` and `tune` set them, for the workload that they start.
FOLDER_VARIABLE = "_HPU_TP_SIGHTINGS"
DRY_RUN_VARIABLE = "_HPU_TP_DRY_RUN"
"""With it, `auto` judges each site and reports that, but keeps the break."""

UNTRACED = "untraced-step"
"""The rule of a site in a step that no HPU graph captures, where any operand is isolated."""


class Joined(Struct, frozen=True, tag=True):
    stack: PlanStack
    group: str
    mode: str


class ModelSeen(Struct, frozen=True, tag=True):
    name: str


class SiteSeen(Struct, frozen=True, tag=True):
    name: str
    verdict: Verdict
    rule: str


class FellBack(Struct, frozen=True, tag=True):
    reason: str


Sighting = Joined | ModelSeen | SiteSeen | FellBack


@dataclass
class Sightings:
    """Of all ranks together. `sites` is in the order of the program."""

    stacks: list[PlanStack] = field(default_factory=list)
    modes: set[str] = field(default_factory=set)
    groups: set[str] = field(default_factory=set)
    models: set[str] = field(default_factory=set)
    sites: dict[str, set[tuple[Verdict, str]]] = field(default_factory=dict)
    fallback: str | None = None

    def add(self, sighting: Sighting) -> None:
        if isinstance(sighting, Joined):
            self.groups.add(sighting.group)
            self.modes.add(sighting.mode)
            if sighting.stack not in self.stacks:
                self.stacks.append(sighting.stack)
        elif isinstance(sighting, ModelSeen):
            self.models.add(sighting.name)
        elif isinstance(sighting, SiteSeen):
            self.sites.setdefault(sighting.name, set()).add((sighting.verdict, sighting.rule))
        else:
            self.fallback = sighting.reason


def write_sighting(folder: str, rank: int, sighting: Sighting) -> None:
    with Path(folder, f"{rank:06}.jsonl").open("ab") as file:
        file.write(msgspec.json.encode(sighting) + b"\n")


def read_sightings(folder: Path) -> Sightings:
    sightings, decoder = Sightings(), msgspec.json.Decoder(Sighting)
    for path in sorted(folder.glob("*.jsonl")):
        for line in path.read_bytes().split(b"\n")[:-1]:  # A killed rank may leave half a line.
            sightings.add(decoder.decode(line))
    return sightings
