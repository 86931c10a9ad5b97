"""Records a workload's sites, searches for the safeguards that must stay, and writes the plan."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from hpu_tp.analysis.rules import RULES
from hpu_tp.analysis.verdicts import CAUTION
from hpu_tp.checks.verify.verifier import NOTHING_TO_REMOVE, Attempt, Verifier
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.launch.scratch import scratch_folder
from hpu_tp.plans.fit import bound, changed_flags, stack_misfit
from hpu_tp.plans.gate import UNTRACED
from hpu_tp.plans.plan_file import Plan, PlannedSite, PlanStack, ReplayApproval, Verification, digest, save_plan
from hpu_tp.plans.probe_file import Probe, load_probe
from hpu_tp.plans.search import Found, NoPlanError, Note, Relaxed, Search, fault_rate, miss_chance
from hpu_tp.plans.trial import REPLAY, Judged, Observations, Trial

FAILED = "failed-verification"
CONTRADICTED = "contradicted-by-probe"
UNOBSERVED = "unobserved"
_LONGEST_EVIDENCE = 400


@dataclass(frozen=True)
class Tuned:
    plan: Plan
    runs: int
    resumed_runs: int


def read_probe(path: str | Path) -> Probe:
    probe = load_probe(path)
    if probe.stack.group != "lazy":
        raise InputError(f"the probe {path} ran without lazy collectives: run hpu-tp probe again, with them")
    return probe


def tune(verifier: Verifier, path: Path, repeats: int, probe: Probe | None = None) -> Tuned:
    """Writes `path` only at the end. Until then each run goes into a log beside it, for the next call to resume."""
    draft = _keep_unobserved(verifier, _record(verifier, probe), path)
    order = _removable(draft)
    run_log = _RunLog(path, [verifier.workload.fingerprint, draft])

    def run_candidate(relaxed: Relaxed, times: int, note: Note) -> None:
        doing = f"Trying {len(relaxed)} of {len(order)} sites, {len(search.pinned)} pinned"
        doing = doing if draft.sites else f"Trying {'with' if relaxed else 'without'} replay"
        candidate = _pin(draft, {name: "on trial" for name in order if name not in relaxed})

        def record(attempt: Attempt) -> None:
            if not attempt.failure:
                _require_followed(candidate, attempt.observations)
            summary = attempt.failure and attempt.failure.partition("\n")[0][:_LONGEST_EVIDENCE]
            run_log.append(relaxed, summary)
            note(summary)

        with scratch_folder("tune") as folder:
            save_plan(candidate, folder / "candidate.json")
            verifier.attempt(doing, Trial("auto", verifier.qk_norm, str(folder / "candidate.json")), times, record)

    search = Search(order, run_candidate, repeats)
    for relaxed, failure in run_log.earlier:
        search.remember(relaxed, failure)
    try:
        found = search.finish()
    except (NoPlanError, InputError):
        run_log_of(path).unlink(missing_ok=True)
        raise
    plan = _conclude(draft, found, verifier.workload.name, fault_rate(repeats))
    save_plan(plan, path)
    run_log_of(path).unlink(missing_ok=True)
    return Tuned(plan, found.runs, len(run_log.earlier))


def _removable(plan: Plan) -> list[str]:
    return [REPLAY] if plan.replays else plan.relaxed


def _record(verifier: Verifier, probe: Probe | None) -> Plan:
    """The analyzer's verdicts, from a run that keeps every break and so cannot be cut short by a faulty site."""
    _, failure, observations = verifier.attempt("Recording the sites", Trial("auto", verifier.qk_norm, dry_run=True))
    if failure:
        raise HpuTpError(f"the workload fails even with every break kept, so no plan can help: {failure}")
    stack, *others = observations.stacks
    if others:
        raise InputError(f"the ranks do not share one stack, so no plan fits all: {stack_misfit(stack, others[0])}")
    may_replay = not stack.bridge_mode.startswith("lazy")
    replays = may_replay and not observations.sites and _replays(verifier)
    # A single rank may have nothing to remove. It gets an empty plan, so that it is rolled out like any other.
    if not (observations.sites or replays) and verifier.workload.has_collectives:
        raise InputError(
            f"the workload has no breaks to remove and replays no step ({stack.bridge_mode}, "
            f"world size {stack.world_size}). {NOTHING_TO_REMOVE}"
        )
    if probe and observations.sites:
        _refuse_foreign_probe(probe, stack)
    return Plan(
        stack=stack,
        engine=observations.engine,
        groups=sorted(observations.groups),
        models=sorted(observations.models),
        sources=sorted(observations.sources),
        replay=ReplayApproval(True, "replayed steps gave the results of guarded ones") if replays else None,
        sites={name: _judge(calls, probe) for name, calls in observations.sites.items()},
    )


def _replays(verifier: Verifier) -> bool:
    """A run that fails counts as one that does, so that the search gets to blame replay."""
    attempt = verifier.attempt("Looking for steps to replay", Trial("auto", verifier.qk_norm))
    return bool(attempt.observations.replayed_steps or attempt.failure)


def _refuse_foreign_probe(probe: Probe, stack: PlanStack) -> None:
    if (probed := probe.stack.bridge_version) != stack.bridge:
        raise InputError(f"the probe is of bridge {probed}, and this is {stack.bridge}: run hpu-tp probe again")
    if changes := [f"{name}={now}, not {then}" for name, then, now in changed_flags(probe.flags, stack.flags)]:
        raise InputError(
            f"the workload has other flags than the probe ({'; '.join(changes)}): run hpu-tp probe again with these"
        )


def _judge(calls: set[Judged], probe: Probe | None) -> PlannedSite:
    boldest = min(calls, key=lambda each: (CAUTION[each.verdict], each.rule == UNTRACED, each.rule))
    verdict, rule = boldest.verdict, boldest.rule
    if probe and verdict != "keep":
        # Even a site that drops its break is isolated in a step that is not traced.
        if not probe.isolation_holds:
            return PlannedSite("keep", CONTRADICTED, "inferred", "the isolating op did not hold in the probe")
        if untrue := sorted({each.rule for each in calls} & probe.contradicted_rules):
            return PlannedSite("keep", CONTRADICTED, "inferred", f"the probe contradicts the rule {untrue[0]}")
    site = PlannedSite(verdict, rule, RULES[rule].grade if rule in RULES else "inferred")
    return bound(site, [each.call for each in calls])


def _keep_unobserved(verifier: Verifier, draft: Plan, path: Path) -> Plan:
    """A clean run says nothing about a site whose errors do not reach the output.

    Each site takes a run of its own, since noticing a group of errors shows only that one of them can be seen.
    """
    order, unobserved = _removable(draft), {}
    run_log = _RunLog(path, [verifier.workload.fingerprint, draft, UNOBSERVED])
    noticed = {name: change for corrupted, change in run_log.earlier for name in corrupted}
    for done, name in enumerate(order):
        verifier.show("Corrupting one site at a time" if draft.sites else "Corrupting replay", done, len(order))
        if name not in noticed:
            noticed[name] = verifier.notice(name)
            run_log.append(frozenset([name]), noticed[name])
        if not noticed[name]:
            what = "each replayed step" if name == REPLAY else "this site"
            unobserved[name] = f"the output did not change when {what} was given {verifier.corruption}"
    return _pin(draft, unobserved, UNOBSERVED)


def _require_followed(candidate: Plan, observations: Observations) -> None:
    """A clean run counts only if the ranks removed all that the candidate allows."""
    unreached = [
        f"{name} kept its break or was not reached" for name in set(candidate.relaxed) - {*observations.relaxed}
    ]
    if unreached or observations.fallback:
        reason = observations.fallback or observations.uncovered or min(unreached)
        raise NoPlanError(f"the workload changes between runs, so its plan does not fit: {reason}")
    if candidate.replays and not observations.replayed_steps:
        raise NoPlanError("the workload changes between runs: it replayed steps before, and now replays none")


def _pin(plan: Plan, evidence: Mapping[str, str], rule: str = FAILED) -> Plan:
    if REPLAY in evidence:
        return replace(plan, replay=ReplayApproval(False, evidence[REPLAY]))
    pins = {name: PlannedSite("keep", rule, "inferred", text) for name, text in evidence.items()}
    return replace(plan, sites={**plan.sites, **pins})


def _conclude(draft: Plan, found: Found, workload: str, rate: float) -> Plan:
    cause = "without this break" if draft.sites else "with replay"
    plan = _pin(draft, {name: f"{cause}, {text}" for name, text in found.pinned.items()})
    sites = dict(plan.sites)
    if not draft.stack.emulated:
        for name, site in sites.items():
            if site.verdict != "keep" or site.rule in (FAILED, CONTRADICTED):
                sites[name] = replace(site, grade="verified")
    chance = float(f"{miss_chance(found.clean_runs, rate):.3g}")
    verification = Verification(workload=workload, clean_runs=found.clean_runs, fault_rate=rate, miss_chance=chance)
    return replace(plan, sites=sites, verification=verification)


def run_log_of(plan: Path) -> Path:
    return plan.with_name(f"{plan.name}.progress")


class _LoggedRun(msgspec.Struct):
    stage: str
    sites: Relaxed
    failure: str | None


class _RunLog:
    """The runs of an unfinished `tune`, one line each. `earlier` holds those of a stage with the same `identity`."""

    def __init__(self, plan: Path, identity: object) -> None:
        self._path, self._stage = run_log_of(plan), digest(identity)
        self.earlier: list[tuple[Relaxed, str | None]] = []
        for line in self._path.read_bytes().splitlines() if self._path.is_file() else ():
            with contextlib.suppress(msgspec.DecodeError, UnicodeError):  # A line that was cut short.
                entry = msgspec.json.decode(line, type=_LoggedRun)
                if entry.stage == self._stage:
                    self.earlier.append((entry.sites, entry.failure))

    def append(self, chosen: Relaxed, failure: str | None) -> None:
        entry = _LoggedRun(self._stage, chosen, failure)
        try:
            with self._path.open("ab") as file:
                file.write(b"\n" + msgspec.json.encode(entry))  # The newline comes first, to end any half line.
        except OSError as error:
            raise InputError(f"cannot write {self._path} ({error.strerror}): choose another --plan") from None
