"""`hpu-tp bench --vllm`: the times of stock vLLM and of modes safe and auto, on the user's own engine."""

import os
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpu_tp.checks.bench.engine_timing import BatchTimes, EngineFacts, TimingRequest, time_engine
from hpu_tp.checks.bench.results import BenchReport, Figure, Samples, Table, describe_machine
from hpu_tp.checks.verify.answers import agreement, answers_in
from hpu_tp.checks.verify.resident import named
from hpu_tp.checks.vllm_engine import Launcher
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.launch.ranks import Deadline
from hpu_tp.plans.plan_file import load_plan
from hpu_tp.settings import PREFIX, Settings, is_setting

_SILENT_SECONDS = 7200.0
"""Long enough to load a large model, or to compile the buckets of one batch size."""
_LEAST_WAIT = 0.1
"""The share of a step from which the device counts as the limit."""

OnProgress = Callable[[str, int, int], None]


class _Timed(NamedTuple):
    facts: EngineFacts
    batches: list[BatchTimes]


def variants(tries: Sequence[str]) -> dict[str, dict[str, str]]:
    """The variables that each changes. A try adds one to the mode that the user serves with."""
    own = {PREFIX + name: "" for name in ("TRACE", "WATCHDOG", "STRICT")}
    chosen = {
        "stock": {name: "" for name in os.environ if is_setting(name)},
        "safe": own | {"HPU_TP_MODE": "safe", "HPU_TP_PLAN": ""},
        "auto": own | {"HPU_TP_MODE": "auto"},
    }
    settings = Settings.from_env()
    if settings.plan:
        load_plan(settings.plan)  # Only auto reads it, and that comes last.
    mode = "auto" if settings.mode == "auto" else "safe"
    for assignment in tries:
        name, equals, value = assignment.partition("=")
        if not (equals and name.isidentifier()):
            raise InputError(f"--try {assignment!r} is not valid: give a variable as NAME=VALUE")
        if name.startswith(PREFIX) and not is_setting(name):
            raise InputError(f"--try {name} would change nothing, since it is not a setting of hpu_tp")
        chosen[f"{mode} {assignment}"] = env = chosen[mode] | {name: value}
        Settings.from_env(os.environ | env)  # So that a mistake shows before hours have passed.
    return chosen


def bench_vllm(
    launcher: Launcher, request: TimingRequest, chosen: Mapping[str, dict[str, str]], on_progress: OnProgress
) -> BenchReport:
    """One engine for each variant. `safe` goes first and must work, while stock may fail where hpu_tp corrects it."""
    found: dict[str, _Timed] = {}
    failures: dict[str, str] = {}
    for name in dict.fromkeys(["safe", *chosen]):
        try:
            found[name] = _time_variant(launcher, request, name, chosen[name], on_progress)
        except HpuTpError as error:
            if name == "safe":
                raise
            print(f"{name}: {error}", file=sys.stderr)
            launcher.has_failed = True
            failures[name] = "its engine failed"  # The cause may name paths, and the report is for sending.
    found = {name: found[name] for name in chosen if name in found}
    return BenchReport(describe_machine(), {"vllm": _figure(found, chosen)}, failures)


def _time_variant(
    launcher: Launcher, request: TimingRequest, name: str, env: dict[str, str], on_progress: OnProgress
) -> _Timed:
    reports: list[Any] = []
    deadline = Deadline(_SILENT_SECONDS)

    def keep(replica: int, report: EngineFacts | BatchTimes) -> None:
        deadline.restart(_SILENT_SECONDS)
        if replica == 0:
            on_progress(f"Timing {name}", len(reports), len(request.batches))
            reports.append(report)

    on_progress(f"Starting vLLM for {name}", 0, len(request.batches))
    with launcher.naming_causes():
        launcher.job(time_engine, request, env).finish(keep, deadline)
    return _Timed(reports[0], reports[1:])


def _figure(found: Mapping[str, _Timed], chosen: Mapping[str, dict[str, str]]) -> Figure:
    facts = found["safe"].facts
    wrong = wrong_answers({name: timed.facts for name, timed in found.items()})

    def table(title: str, samples_of: Callable[[BatchTimes], list[float]]) -> Table:
        samples: Samples = {}
        for name, timed in found.items():
            for times in timed.batches:
                column = f"{name} (wrong)" if name in wrong else name
                samples.setdefault(f"batch {times.batch}", {})[column] = samples_of(times)
        return Table.of(title, facts.source, samples)

    baseline = "stock" if "stock" in found else "safe"
    usual = {times.batch: statistics.median(_means(times)) for times in found[baseline].batches}
    tables = [
        table(f"Time per token, ms: {facts.workload}", _means),
        table(f"Times as fast as {baseline}", lambda times: [usual[times.batch] / mean for mean in _means(times)]),
        table("Time per token at the 99th percentile, ms", lambda times: [np.percentile(np.hstack(times.steps), 99)]),
        table("Time to the first token, ms", lambda times: times.first_tokens),
        table("Share of a step in which the host waits for the device, %", lambda times: [100 * _waiting(times)]),
    ]
    notes = [f"The answers of {name} are wrong. {why}" for name, why in wrong.items()]
    for name, timed in found.items():
        limits = []
        for times in timed.batches:
            limit = "device" if _waiting(times) >= _LEAST_WAIT else "host"
            limits.append(f"the {limit} at batch {times.batch}")
        notes.append(f"With {name}, the limit is {', '.join(limits)}.")
    for name, timed in found.items():
        settings = Settings.from_env(os.environ | chosen[name])
        if settings.mode == "auto" and not settings.plan:
            notes.append(f"{name} ran without a plan. Run hpu-tp tune before you serve with it.")
        elif any(times.mode != settings.mode for times in timed.batches):
            notes.append(f"The plan does not fit this engine, so {name} ran as safe. Run hpu-tp tune again.")
    notes += [f"The q/k norm is {Settings.from_env(os.environ | chosen['safe']).qk_norm} in safe and auto."]
    notes.append(facts.software)
    if facts.source != "timed-on-Gaudi":
        notes.append("This did not run on a Gaudi, and says nothing about one.")
    return Figure(tables, notes)


def wrong_answers(found: Mapping[str, EngineFacts]) -> dict[str, str]:
    """Mode safe stands for the truth, since it has every correction and every safeguard."""
    samples = {name: answers_in(named([facts.sample.unpacked()])) for name, facts in found.items()}
    verdicts = {name: agreement(samples["safe"], samples[name], found["safe"].tolerance) for name in found}
    wrong = {name: f"Beside mode safe, {why}." for name, (ok, why) in verdicts.items() if not ok}
    # A fault of the model can move the answers by less than rounding may, so the start-up's own findings count too.
    if "stock" in found and found["safe"].corrected:
        wrong["stock"] = " ".join(found["safe"].corrected)
    return wrong


def _means(times: BatchTimes) -> list[float]:
    return [statistics.mean(steps) for steps in times.steps]


def _waiting(times: BatchTimes) -> float:
    return times.wait / (times.host + times.wait)
