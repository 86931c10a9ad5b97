"""Runs a workload as stock does and with hpu_tp, and compares the outputs."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from hpu_tp.checks.verify.compare import NOISE_FACTOR, Baseline, closeness
from hpu_tp.checks.verify.outputs import Output
from hpu_tp.checks.verify.workload import Accept, Workload
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.plans import sightings as seen
from hpu_tp.plans.plan import PlanStack
from hpu_tp.plans.plan_file import load_plan
from hpu_tp.plans.search import Note, fault_rate, miss_chance
from hpu_tp.settings import Mode, QkNorm, Settings

OnProgress = Callable[[str, int, int], None]
"""Gets what is under way, the runs of it that are done, and their number."""


class Check(Struct, frozen=True):
    name: str
    ok: bool
    detail: str
    seconds: float = 0


@dataclass(frozen=True)
class Variant:
    mode: Mode
    qk_norm: QkNorm
    plan: Path | None = None
    dry_run: bool = False

    def environment(self, sightings: str) -> dict[str, str]:
        return {
            "HPU_TP_MODE": self.mode,
            "HPU_TP_QK_NORM": self.qk_norm,
            "HPU_TP_PLAN": str(self.plan.absolute()) if self.plan else "",
            seen.FOLDER_VARIABLE: sightings,
            seen.DRY_RUN_VARIABLE: "1" if self.dry_run else "",
        }


class Verifier:
    """Making one runs the baselines. `checks` grows with each comparison.

    Breaks and arithmetic are judged apart. The baseline has stock's breaks and the candidate's arithmetic, so
    candidates must equal it, and it must be close to stock.
    """

    def __init__(
        self, workload: Workload, qk_norm: QkNorm, *, use_stock: bool = True, on_progress: OnProgress = lambda *_: None
    ) -> None:
        self.workload, self.qk_norm, self.on_progress = workload, qk_norm, on_progress
        self.checks: list[Check] = []
        self.stack: PlanStack | None = None
        self._clock = time.monotonic()

        stock = self._output_of(Variant("off", "split"), "Running stock") if use_stock else None
        wire = Settings.from_env().wire
        self._arithmetic = f"the {qk_norm} norm" + ("" if wire == "native" else f" with {wire} on the wire")
        reuses_stock = stock is not None and (qk_norm, wire) == ("split", "native")
        # Mode off compresses nothing, and there vLLM's plugin does not even change the norm.
        variant = Variant("off" if reuses_stock or (self.stack and wire == "native") else "safe", qk_norm)
        self._baseline_name = f"mode {variant.mode}"
        first = stock if stock is not None and reuses_stock else self._output_of(variant, "Running the baseline")
        if not first:
            raise InputError(
                "the workload gave no output to compare: print its results, or name their file in --output"
            )
        self._baseline = Baseline(first, self._output_of(variant, "Running the baseline again"))
        self.add(f"{self._baseline_name} repeats itself", self._baseline.is_usable, _describe_noise(self._baseline))
        if stock is not None and not reuses_stock:
            self._compare_arithmetic(stock)
        self._compare_with_reference({self._arithmetic: first, **({} if stock is None else {"stock": stock})})

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)

    def attempt(self, variant: Variant, times: int, note: Note) -> seen.Sightings:
        """Notes each run of a candidate, and stops at the first that fails."""

        def accept(output: Output) -> bool:
            note(difference := self._baseline.difference(output))
            return difference is None

        ending, sightings = self._run(variant, times, accept)
        if ending:
            note(ending)
        return sightings

    def check_mode(self, mode: Mode, plan: Path | None, repeats: int) -> bool:
        """Whether every run was clean."""
        doing = f"mode {mode}" + (" with the plan" if plan else "")
        results: list[str | None] = []

        def note(failure: str | None) -> None:
            results.append(failure)
            self.on_progress(f"Running {doing}", len(results), repeats)

        self.on_progress(f"Running {doing}", 0, repeats)
        sightings = self.attempt(Variant(mode, self.qk_norm, plan), repeats, note)
        name = f"{doing} matches {self._baseline_name}"
        if results[-1]:
            self.add(name, False, f"run {min(len(results), repeats)} of {repeats}: {results[-1]}")
        else:
            rate = fault_rate(repeats)
            exactness = "within the baseline's noise" if self._baseline.noise else "bit for bit"
            self.add(name, True, f"{exactness} in {describe_runs(repeats, rate)}")
        if plan:
            self._check_plan_was_used(plan, sightings)
        return not results[-1]

    def _run(self, variant: Variant, times: int, accept: Accept) -> tuple[str | None, seen.Sightings]:
        with tempfile.TemporaryDirectory(prefix="hpu-tp-sightings-") as folder:
            ending = self.workload.run(variant.environment(folder), times, accept)
            sightings = seen.read_sightings(Path(folder))
        self.stack = next(iter(sightings.stacks), self.stack)
        if others := sightings.modes - {variant.mode}:
            raise InputError(f"the workload sets mode {min(others)} itself: let it take the mode from HPU_TP_MODE")
        if not (ending or sightings.modes or variant.mode == "off"):
            raise InputError(
                "the workload made no hpu_tp.Communicator, so the mode changes nothing: use one, or vLLM's plugin"
            )
        return ending, sightings

    def _output_of(self, variant: Variant, doing: str) -> Output:
        outputs: list[Output] = []

        def keep(output: Output) -> bool:
            outputs.append(output)
            return True

        self.on_progress(doing, 0, 1)
        if ending := self._run(variant, 1, keep)[0]:
            raise HpuTpError(f"the workload fails in mode {variant.mode}, before any break is removed: {ending}")
        return outputs[0]

    def _compare_arithmetic(self, stock: Output) -> None:
        name = f"{self._arithmetic} agrees with stock"
        if self._baseline.difference(stock) is None:
            self.add(name, True, "within the baseline's noise" if self._baseline.noise else "bit for bit")
        else:
            ok, figures = closeness(
                self._baseline.compared, self._baseline.without_timings(stock), self.workload.tolerance
            )
            self.add(name, ok, figures + ("" if ok else ". If that is expected, raise --tolerance or pass --no-stock"))

    def _compare_with_reference(self, outputs: dict[str, Output]) -> None:
        self.on_progress("Comparing the baselines", 0, 1)
        if expected := self.workload.reference():
            for name, output in outputs.items():
                self.add(f"{name} agrees with unsharded maths", *closeness(expected, output, self.workload.tolerance))

    def _check_plan_was_used(self, path: Path, sightings: seen.Sightings) -> None:
        relaxed = {name for name, site in load_plan(path).sites.items() if site.verdict != "keep"}
        reached = {name for name, verdicts in sightings.sites.items() if any(v != "keep" for v, _ in verdicts)}
        detail = sightings.fallback or f"{len(reached)} of the {len(relaxed)} breaks that it removes were exercised"
        self.add("the plan fits", not sightings.fallback and bool(reached or not relaxed), detail)

    def add(self, name: str, ok: bool, detail: str) -> None:
        started, self._clock = self._clock, time.monotonic()
        self.checks.append(Check(name, ok, detail, round(self._clock - started, 2)))


def describe_runs(clean_runs: int, rate: float) -> str:
    return (
        f"{clean_runs} run{'s' * (clean_runs != 1)}. The chance of missing a fault that shows in 1 run of "
        f"{1 / rate:.0f} is {100 * miss_chance(clean_runs, rate):.2g}%"
    )


def _describe_noise(baseline: Baseline) -> str:
    exact = len(baseline.compared) - len(baseline.noise)
    told = [f"{exact} of {len(baseline.output)} parts of the output bit for bit"]
    if baseline.noise:
        largest = max(baseline.noise.values())
        told.append(f"{len(baseline.noise)} vary by up to {largest:.1e}, and may vary {NOISE_FACTOR} times as much")
    if baseline.lines_with_timings:
        told.append(f"{baseline.lines_with_timings} lines are compared without their numbers that vary widely")
    if baseline.ignored:
        first = baseline.ignored[0]
        told.append(
            f"{len(baseline.ignored)} vary too much to be compared, such as {(first.text or first.name)[:80]!r}"
        )
    return "; ".join(told) + ("" if baseline.is_usable else ". Seed the workload, so that its results repeat")
