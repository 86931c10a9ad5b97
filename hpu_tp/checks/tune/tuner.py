"""Records a workload's sites, searches for the breaks that must stay, and writes the plan."""

import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from hpu_tp.analysis.rules import CAUTION, RULES, Verdict
from hpu_tp.checks.tune.journal import Journal
from hpu_tp.checks.verify.verifier import Variant, Verifier
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.plans import sightings as seen
from hpu_tp.plans.plan import Plan, PlanStack, Site, Verification, changed_flags, stack_misfit
from hpu_tp.plans.plan_file import digest, save_plan
from hpu_tp.plans.probe_file import load_probe
from hpu_tp.plans.search import Found, NoPlanError, Note, Relaxed, Search, fault_rate, miss_chance

FAILED = "failed-verification"
CONTRADICTED = "contradicted-by-probe"
_LONGEST_EVIDENCE = 400


@dataclass(frozen=True)
class Doubts:
    """What a probe of the device found untrue, and where. `bridge` is None without a probe."""

    rules: Collection[str] = ()
    isolation: bool = False
    bridge: str | None = None
    flags: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Tuned:
    plan: Plan
    runs: int
    resumed_runs: int


def read_doubts(probe: str | Path | None) -> Doubts:
    if probe is None:
        return Doubts()
    found = load_probe(probe)
    if found.stack.group != "lazy":
        raise InputError(f"the probe {probe} ran without lazy collectives: run hpu-tp probe again, with them")
    return Doubts(found.contradicted_rules, not found.isolation_holds, found.stack.bridge_version, found.flags)


def tune(verifier: Verifier, path: Path, repeats: int, doubts: Doubts | None = None) -> Tuned:
    """Writes `path` only at the end. Until then each run goes into a journal beside it, for the next call to resume."""
    draft = _record(verifier, doubts or Doubts())
    order = [name for name, site in draft.sites.items() if site.verdict != "keep"]
    journal = Journal(path, digest([verifier.workload.fingerprint, draft, order]), order)

    def run_candidate(relaxed: Relaxed, times: int, note: Note) -> None:
        doing = f"Trying {len(relaxed)} of {len(order)} sites, {len(search.pinned)} pinned"
        runs_before = search.runs

        def record(failure: str | None) -> None:
            summary = failure and failure.partition("\n")[0][:_LONGEST_EVIDENCE]
            journal.append(relaxed, summary)
            note(summary)
            verifier.on_progress(doing, search.runs - runs_before, times)

        verifier.on_progress(doing, 0, times)
        with tempfile.TemporaryDirectory(prefix="hpu-tp-tune-") as folder:
            candidate = Path(folder, "candidate.json")
            save_plan(_pin(draft, {name: "on trial" for name in order if name not in relaxed}), candidate)
            sightings = verifier.attempt(Variant("auto", verifier.qk_norm, candidate), times, record)
        if sightings.fallback:
            raise NoPlanError(f"the workload changes between runs, so its plan does not fit: {sightings.fallback}")

    search = Search(order, run_candidate, repeats)
    for relaxed, failure in journal.earlier:
        search.remember(relaxed, failure)
    try:
        found = search.finish()
    except NoPlanError:
        journal.remove()
        raise
    plan = _conclude(draft, found, verifier.workload.name, fault_rate(repeats))
    save_plan(plan, path)
    journal.remove()
    return Tuned(plan, found.runs, len(journal.earlier))


def _record(verifier: Verifier, doubts: Doubts) -> Plan:
    """The analyzer's verdicts, from a run that keeps every break and so cannot be cut short by a faulty site."""
    verifier.on_progress("Recording the sites", 0, 1)
    results: list[str | None] = []
    sightings = verifier.attempt(Variant("auto", verifier.qk_norm, dry_run=True), 1, results.append)
    if results[-1]:
        raise HpuTpError(f"the workload fails even with every break kept, so no plan can help: {results[-1]}")
    stack, *others = sightings.stacks
    if others:
        raise InputError(f"the ranks do not share one stack, so no plan fits all: {stack_misfit(stack, others[0])}")
    if not sightings.sites:
        raise InputError(
            f"the workload has no breaks to remove ({stack.bridge_mode}, world size {stack.world_size}): it needs "
            "PT_HPU_LAZY_MODE=1, PT_HPU_ENABLE_LAZY_COLLECTIVES=true and collectives on the hpu device"
        )
    if doubts.bridge:
        _refuse_foreign_probe(doubts, stack)
    sites = {name: _judge(verdicts, doubts) for name, verdicts in sightings.sites.items()}
    return Plan(stack=stack, groups=sorted(sightings.groups), models=sorted(sightings.models), sites=sites)


def _refuse_foreign_probe(doubts: Doubts, stack: PlanStack) -> None:
    if doubts.bridge != stack.bridge:
        raise InputError(f"the probe is of bridge {doubts.bridge}, and this is {stack.bridge}: run hpu-tp probe again")
    if changes := [f"{name}={now}, not {then}" for name, then, now in changed_flags(doubts.flags, stack.flags)]:
        raise InputError(
            f"the workload has other flags than the probe ({'; '.join(changes)}): run hpu-tp probe again with these"
        )


def _judge(verdicts: set[tuple[Verdict, str]], doubts: Doubts) -> Site:
    verdict, rule = min(verdicts, key=lambda pair: (CAUTION[pair[0]], pair[1] == seen.UNTRACED, pair[1]))
    if verdict != "keep":
        # Even a site that drops its break is isolated in a step that is not traced.
        if doubts.isolation:
            return Site("keep", CONTRADICTED, "inferred", "the isolating op did not hold in the probe")
        if untrue := sorted({each for _, each in verdicts}.intersection(doubts.rules)):
            return Site("keep", CONTRADICTED, "inferred", f"the probe contradicts the rule {untrue[0]}")
    return Site(verdict, rule, RULES[rule].grade if rule in RULES else "inferred")


def _pin(plan: Plan, evidence: Mapping[str, str]) -> Plan:
    pins = {name: Site("keep", FAILED, "inferred", text) for name, text in evidence.items()}
    return msgspec.structs.replace(plan, sites={**plan.sites, **pins})


def _conclude(draft: Plan, found: Found, workload: str, rate: float) -> Plan:
    sites = _pin(draft, {name: f"without this break, {text}" for name, text in found.pinned.items()}).sites
    if not draft.stack.emulated:
        for name, site in sites.items():
            if site.verdict != "keep" or site.rule in (FAILED, CONTRADICTED):
                sites[name] = msgspec.structs.replace(site, grade="verified")
    chance = float(f"{miss_chance(found.clean_runs, rate):.3g}")
    verification = Verification(workload=workload, clean_runs=found.clean_runs, fault_rate=rate, miss_chance=chance)
    return msgspec.structs.replace(draft, sites=sites, verification=verification)
