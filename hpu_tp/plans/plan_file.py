"""A plan: the safeguards that runs have shown to be removable, and what they ran. docs/tools.md has the format."""

import hashlib

import msgspec
from msgspec import Struct

from hpu_tp.analysis.verdicts import Grade, Verdict
from hpu_tp.plans.documents import Document
from hpu_tp.version import is_emulated

FORMAT = "hpu_tp plan"
VERSION = 2
MAX_BYTES = 8 * 2**20


class PlanStack(Struct, frozen=True, kw_only=True):
    """`flags` and `settings` hold only the variables that differ from their defaults."""

    bridge: str | None
    bridge_mode: str
    flags: dict[str, str]
    world_size: int
    qk_norm: str
    settings: dict[str, str]
    packages: dict[str, str] = {}
    device: str | None = None

    def __post_init__(self) -> None:
        if self.bridge_mode == "eager":  # The bridge's word for compile mode, which stored plans may have.
            msgspec.structs.force_setattr(self, "bridge_mode", "compile")

    @property
    def emulated(self) -> bool:
        return is_emulated(self.bridge)


class PlannedSite(Struct, frozen=True, omit_defaults=True):
    """`verdict` is the boldest treatment allowed. `evidence` says why `tune` kept the break.

    The verdict holds for these `callers`, and for operands of these `shapes` from these `producers`.
    """

    verdict: Verdict
    rule: str
    grade: Grade
    evidence: str = ""
    callers: tuple[str, ...] = ()
    shapes: tuple[str, ...] = ()
    producers: tuple[str, ...] = ()


class ReplayApproval(Struct, frozen=True):
    passed: bool
    evidence: str


class Verification(Struct, frozen=True, kw_only=True):
    """A fault that shows in `fault_rate` of all runs would have escaped these with a chance of `miss_chance`."""

    workload: str
    clean_runs: int
    fault_rate: float
    miss_chance: float


class Plan(Struct, frozen=True, kw_only=True):
    """Version 1 is version 2 without `packages`, `sources`, `replay` and the last three fields of a site.

    `engine` holds vLLM's options. A plan that lacks them, or the stack's `device`, is not held to them.
    """

    format: str = FORMAT
    version: int = VERSION
    stack: PlanStack
    engine: dict[str, str] = {}
    groups: list[str]
    models: list[str]
    sources: list[str] = []
    verification: Verification | None = None
    replay: ReplayApproval | None = None
    sites: dict[str, PlannedSite]

    @property
    def relaxed(self) -> list[str]:
        """The sites that lose their breaks."""
        return [name for name, site in self.sites.items() if site.verdict != "keep"]

    @property
    def replays(self) -> bool:
        return self.replay is not None and self.replay.passed


_PLANS = Document(Plan, "plan", "hpu-tp tune", VERSION, MAX_BYTES)
load_plan, save_plan = _PLANS.load, _PLANS.save


def digest(content: object) -> str:
    """Equal for plans that differ only in spacing, encoding or order."""
    return hashlib.sha256(msgspec.json.encode(content, order="sorted")).hexdigest()[:12]
