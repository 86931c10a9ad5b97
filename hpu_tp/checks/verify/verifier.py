"""Runs a workload in mode off and with hpu_tp at work, compares the outputs, and proves that they can show a fault."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from hpu_tp.checks.verify.compare import Baseline
from hpu_tp.checks.verify.outputs import Output
from hpu_tp.checks.verify.resident import ResidentWorkload
from hpu_tp.checks.verify.workload import Check, Workload
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.launch.scratch import scratch_folder
from hpu_tp.plans.plan_file import Plan, PlanStack, load_plan
from hpu_tp.plans.search import fault_rate, miss_chance
from hpu_tp.plans.trial import REPLAY, Corruption, Observations, Trial
from hpu_tp.settings import Mode, QkNorm, Settings

MOST_GROWTH = 16 * 2**20
NOTHING_TO_REMOVE = (
    "In lazy mode it needs PT_HPU_LAZY_MODE=1, PT_HPU_ENABLE_LAZY_COLLECTIVES=true and collectives on the hpu device. "
    "In compile mode it needs compiled layers that hpu_tp replays, as with --vllm; the log says why any is not"
)
_OPENING_RUNS = 4  # Mode off, the baseline twice, and one that is corrupted.
_MOST_SITES_SAMPLED = 8
_WARM_UP_SHARE = 0.1

OnProgress = Callable[[str, int, int, str], None]
"""Gets what is under way, the runs of it that are done, their number, and how far the current run has come."""


class Attempt(NamedTuple):
    """Of a candidate, so far. Only the last run can have failed."""

    runs: int
    failure: str | None
    observations: Observations


class Verifier:
    """Making one runs the baselines. `checks` grows with each comparison.

    Safeguards and arithmetic are judged apart. The baseline has every safeguard and the candidate's arithmetic, so
    candidates must equal it, and it must be close to mode off.
    """

    def __init__(
        self, workload: Workload, qk_norm: QkNorm, *, use_off: bool = True, on_progress: OnProgress = lambda *_: None
    ) -> None:
        self.workload, self.qk_norm, self.on_progress = workload, qk_norm, on_progress
        self.checks: list[Check] = []
        self.stack: PlanStack | None = None
        self._clock = time.monotonic()
        self._stage = "", 0, 1

        off = self._output_of(Trial("off", "split"), "Running mode off", 0) if use_off else None
        wire = Settings.from_env().wire
        self._arithmetic = f"the {qk_norm} norm" + ("" if wire == "native" else f" with {wire} on the wire")
        # Mode off compresses nothing, and under vLLM it keeps to one norm.
        off_will_do = self.stack is not None and wire == "native" and not workload.starts_slowly
        self._baseline_trial = trial = Trial("off" if off_will_do else "safe", qk_norm)
        reuses_off = trial == Trial("off", "split")
        first = off if reuses_off else self._output_of(trial, "Running the baseline", 1)
        if not first:
            raise InputError(
                "the workload gave no output to compare: print its results, or name their file in --output"
            )
        self._baseline = baseline = Baseline(first, self._output_of(trial, "Running the baseline again", 2))
        told = "; ".join(filter(None, [*baseline.describe(), workload.scope, baseline.flaw]))
        self._add(f"mode {trial.mode} repeats itself", not baseline.flaw, told)
        if not baseline.flaw:
            if off is not None and not reuses_off:
                self._compare_arithmetic(off)
            self._compare_with_reference({self._arithmetic: first, **({} if off is None else {"mode off": off})})
        is_sound = not baseline.flaw and all(check.ok is not False for check in workload.own_checks)
        self.can_judge = is_sound and self._check_sight()

    @property
    def ok(self) -> bool:
        return all(check.ok is not False for check in self.checks)

    @property
    def corruption(self) -> str:
        """The least error that the output has to show, in words."""
        return f"an error of {100 * self._baseline.corruption_size:.2g}% (or of the last bit, if that is more)"

    def show(self, doing: str, done: int = 0, total: int = 1) -> None:
        self._stage = doing, done, total
        self.on_progress(doing, done, total, "")

    def attempt(
        self, doing: str, trial: Trial, times: int = 1, after_run: Callable[[Attempt], None] = lambda _: None
    ) -> Attempt:
        """Runs a candidate that many times, or until a run fails."""
        self.show(doing, 0, times)
        observations = Observations()
        with scratch_folder("trial") as folder:
            for runs in range(1, times + 1):
                result = self._run(trial, folder, observations)
                failure = self._failure_of(result, observations)
                after_run(attempt := Attempt(runs, failure, observations))
                self.show(doing, runs, times)
                if failure:
                    break
        if failure and not isinstance(result, str):
            self.workload.recover(lambda: not any(self._differences(self._baseline_trial)))
        return attempt

    def notice(self, site: str) -> str | None:
        """What changes in the output when only this site is corrupted, if anything."""
        corruption = Corruption(self._baseline.corruption_size, site)
        return self._notice(Trial("auto", self.qk_norm, dry_run=site != REPLAY, corruption=corruption))

    def check_mode(self, mode: Mode, plan: Path | None, repeats: int, *, demanded: bool = True) -> bool:
        """Whether every run was clean. Mode auto fails where it changes nothing, unless it was not `demanded`."""
        doing = f"mode {mode}" + (" with the plan" if plan else "")
        trial = Trial(mode, self.qk_norm, str(plan.absolute()) if plan else None)
        runs, failure, observations = self.attempt(f"Running {doing}", trial, repeats)
        baseline = self._baseline_trial.mode
        name = f"{doing} matches {'its earlier runs' if mode == baseline else f'mode {baseline}'}"
        if failure:
            self._add(name, False, f"run {runs} of {repeats}: {failure}")
        elif mode == "auto" and not (plan or observations.relaxed or observations.replayed_steps):
            told = f"it removed no break and replayed no step, so these runs say nothing about it. {NOTHING_TO_REMOVE}"
            self._add(name, False if demanded and self.workload.has_collectives else None, told)
        else:
            exactness = "within the baseline's noise" if self._baseline.noise else "bit for bit"
            replayed = f", with {observations.replayed_steps} steps replayed," if observations.replayed_steps else ""
            told = f"{exactness}{replayed} in {describe_runs(repeats, fault_rate(repeats))}"
            self._add(name, True, "; ".join([told, *self._baseline.take_unjudged()]))
        if plan:
            self._check_plan_was_used(load_plan(plan), observations)
        if observations.relaxed and not failure:
            self._check_sight_of_sites(observations.relaxed)
        if observations.replayed_steps and not failure:
            self._check_sight_of_replay()
        return not failure

    def check_soak(self, mode: Mode, plan: Path | None, steps: int, *, demanded: bool = True) -> None:
        """A long run, in which nothing may differ, hang or leak."""
        workload = self.workload
        assert isinstance(workload, ResidentWorkload)
        runs = max(3, math.ceil(steps / workload.steps_per_run))
        samples = workload.memory = []
        if self.check_mode(mode, plan, runs, demanded=demanded):
            self._add(f"memory stays flat over {runs * workload.steps_per_run:,} steps", *judge_memory(samples[:runs]))

    def _run(self, trial: Trial, folder: Path, observations: Observations) -> Output | str:
        result = self.workload.run(trial, folder, lambda detail: self.on_progress(*self._stage, detail))
        observations.take(folder)
        self.stack = next(iter(observations.stacks), self.stack)
        if others := observations.modes - {trial.mode}:
            raise InputError(f"the workload sets mode {min(others)} itself: let it take the mode from HPU_TP_MODE")
        if not (isinstance(result, str) or observations.modes or trial.mode == "off"):
            raise InputError(
                "the workload made no hpu_tp.Communicator, so the mode changes nothing: use one, or vLLM's plugin"
            )
        return result

    def _failure_of(self, result: Output | str, observations: Observations) -> str | None:
        if isinstance(result, str):
            return result
        if difference := self._baseline.difference(result):
            return difference
        if observations.replay_failure:
            return f"replay failed: {observations.replay_failure}"
        return next((check.detail for check in self.workload.own_checks if check.ok is False), None)

    def _run_once(self, trial: Trial) -> Output | str:
        """The output, or what ended the run."""
        with scratch_folder("trial") as folder:
            return self._run(trial, folder, Observations())

    def _output_of(self, trial: Trial, doing: str, done: int) -> Output:
        self.show(doing, done, _OPENING_RUNS)
        result = self._run_once(trial)
        if isinstance(result, str):
            raise HpuTpError(f"the workload fails in mode {trial.mode}, before any break is removed: {result}")
        for check in self.workload.own_checks:
            name = f"in mode {trial.mode}, {check.name}"
            earlier = [each.ok for each in self.checks if each.name == name]
            if not earlier or (check.ok is False and False not in earlier):
                self._add(name, check.ok, check.detail)
        return result

    def _differences(self, trial: Trial) -> tuple[str | None, str | None]:
        """What ended the run, and how its output differs."""
        result = self._run_once(trial)
        if isinstance(result, str):
            return result.partition("\n")[0], None
        return None, self._baseline.difference(result, partial=trial.brief)

    def _notice(self, trial: Trial) -> str | None:
        assert trial.corruption is not None
        for brief in (True, False) if isinstance(self.workload, ResidentWorkload) else (False,):
            ending, difference = self._differences(replace(trial, brief=brief))
            if ending:
                # A program may check its own results. But the ops that corrupt must not be what ended it.
                harmless = replace(trial, brief=brief, corruption=replace(trial.corruption, size=0.0))
                return None if trial.corruption.integers or any(self._differences(harmless)) else ending
            if difference:
                return difference
        return None

    def _check_sight(self) -> bool:
        if not self.workload.has_collectives:
            self._add("the output can show a fault", None, "there is no tensor-parallel collective to corrupt")
            return True
        self.show("Corrupting every collective on purpose", 3, _OPENING_RUNS)
        corruptions = (Corruption(self._baseline.corruption_size, integers=integers) for integers in (False, True))
        noticed = any(self._notice(Trial("safe", self.qk_norm, corruption=each)) for each in corruptions)
        told = f"it {'changed' if noticed else 'did not change'} when every collective was given {self.corruption}"
        remedy = (
            ". The workload must run collectives through hpu_tp, and give out what depends on them in full precision, "
            "such as log-probabilities in place of tokens"
        )
        self._add("the output can show a fault", noticed, told + ("" if noticed else remedy))
        return noticed

    def _check_sight_of_sites(self, sites: Sequence[str]) -> None:
        """Each takes a run, so of many sites it takes a sample. `tune` tries them all."""
        count = min(len(sites), _MOST_SITES_SAMPLED)
        blind = []
        for done, index in enumerate(np.linspace(0, len(sites) - 1, count).round().astype(int)):
            self.show("Corrupting one site at a time", done, count)
            if not self.notice(sites[index]):
                blind.append(sites[index])
        if blind:
            told = f"it did not change with an error at {', '.join(blind)}. hpu-tp tune keeps the break at such a site"
        else:
            told = f"it changed with an error at each of {count} sites, of the {len(sites)} that lose their breaks"
        self._add("the output can show a fault at one site", not blind, told)

    def _check_sight_of_replay(self) -> None:
        self.show("Corrupting replay")
        noticed = bool(self.notice(REPLAY))
        told = f"it {'changed' if noticed else 'did not change'} when each replayed step was given {self.corruption}"
        self._add("the output can show a fault in replay", noticed, told)

    def _compare_arithmetic(self, off: Output) -> None:
        name = f"mode {self._baseline_trial.mode}, with {self._arithmetic}, agrees with mode off"
        if self._baseline.difference(off) is None:
            self._add(name, True, "within the baseline's noise" if self._baseline.noise else "bit for bit")
        else:
            ok, figures = self.workload.closeness(self._baseline.compared, self._baseline.without_timings(off))
            self._add(name, ok, figures + ("" if ok else ". If that is expected, raise --tolerance or pass --no-off"))

    def _compare_with_reference(self, outputs: dict[str, Output]) -> None:
        self.show("Comparing the baselines", 3, _OPENING_RUNS)
        if expected := self.workload.reference():
            for name, output in outputs.items():
                self._add(f"{name} agrees with unsharded maths", *self.workload.closeness(expected, output))

    def _check_plan_was_used(self, plan: Plan, observations: Observations) -> None:
        told = []
        if plan.sites:
            told.append(f"{len(observations.relaxed)} of the {len(plan.relaxed)} breaks that it removes were exercised")
        if plan.replay:
            told.append(f"{observations.replayed_steps} steps were replayed" if plan.replays else "it keeps replay off")
        was_used = (observations.relaxed or not plan.relaxed) and (observations.replayed_steps or not plan.replays)
        detail = observations.fallback or "; ".join(filter(None, [*told, observations.uncovered]))
        self._add("the plan fits", bool(was_used and not observations.fallback), detail)

    def _add(self, name: str, ok: bool | None, detail: str) -> None:
        started, self._clock = self._clock, time.monotonic()
        self.checks.append(Check(name, ok, detail, round(self._clock - started, 2)))


def describe_runs(clean_runs: int, rate: float) -> str:
    return (
        f"{clean_runs} run{'s' * (clean_runs != 1)}. The chance of missing a fault that shows in 1 run of "
        f"{1 / rate:.0f} is {100 * miss_chance(clean_runs, rate):.2g}%"
    )


def judge_memory(samples: Sequence[np.ndarray]) -> tuple[bool, str]:
    """Each sample is [rank, host or device], in bytes. The first few may come before all caches are warm."""
    growth = (samples[-1] - samples[max(1, int(_WARM_UP_SHARE * len(samples)))]).max(axis=0)
    told = [
        f"{where} {samples[-1][:, index].max() / 2**20:.1f} MiB ({growth[index] / 2**20:+.1f} since warm-up)"
        for index, where in enumerate(("host", "device"))
    ]
    return bool(growth.max() <= MOST_GROWTH), f"the worst rank has {', '.join(told)}; the limit is +{MOST_GROWTH >> 20}"
