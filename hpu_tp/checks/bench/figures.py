"""The figures of `hpu-tp bench` on the built-in MiniMax-M2, and the ranks that measure them."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from hpu_tp import bridge
from hpu_tp.analysis import costs
from hpu_tp.checks.bench import rank
from hpu_tp.checks.bench.rank import BenchRequest
from hpu_tp.checks.bench.results import BenchReport, Figure, Samples, Source, Table, describe_machine
from hpu_tp.checks.built_in import AUTO_ADAPTIVE, FORK, SAFE_FUSED, UNGUARDED
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.launch.job import Job
from hpu_tp.plans.probe_file import Probe
from hpu_tp.version import is_emulated
from hpu_tp.watchdog.supervisor import DEFAULT_SECONDS

_WEIGHTS = {"FP8": costs.FP8_BYTES, "bf16": costs.BF16_BYTES}


@functools.cache  # Two figures need the same warm-ups.
def _measure(work: Callable[[BenchRequest], Iterator[Samples]], asked: BenchRequest, nproc: int) -> Samples:
    """The highest of any rank, for each sample."""
    env = {"HPU_TP_TRACE": "", "HPU_TP_WATCHDOG": "", **bridge.lazy_collective_flags()}
    # Counting takes time of its own, so it is on only where nothing is timed.
    env["PT_HPU_ENABLE_CACHE_METRICS"] = str(int(work is rank.launches))
    if asked.backend != "gaudi":
        env["OMP_NUM_THREADS"] = "1"
    by_rank = Job(work, asked, nproc, asked.backend == "emulator", env, DEFAULT_SECONDS).finish()
    return {
        row: {column: np.max([samples[row][column] for samples in by_rank], axis=0).tolist() for column in columns}
        for row, columns in by_rank[0].items()
    }


def _on_gaudi(asked: BenchRequest) -> bool:
    return asked.backend == "gaudi" and not is_emulated(bridge.version())


def _counted(asked: BenchRequest, what: str, counts: Samples) -> Figure:
    source: Source = "counted-on-Gaudi" if _on_gaudi(asked) else "counted-on-emulator"
    return Figure([Table.of(f"{what}: {asked.model.name}, batch {asked.batch}", source, counts)])


def launches(asked: BenchRequest) -> Figure:
    counts: Samples = {}
    for tp in asked.tp_sizes:
        for operands, by_variant in _measure(rank.launches, asked, tp).items():
            for name, count in by_variant.items():
                counts.setdefault(name, {})[f"TP {tp}, {operands}"] = count
    return _counted(asked, "Launches per decode step", counts)


def graphs(asked: BenchRequest) -> Figure:
    recipes = {name: _warm_up(asked, name)["recipes"] for name in (FORK, UNGUARDED, SAFE_FUSED, AUTO_ADAPTIVE)}
    return _counted(asked, "Distinct graphs compiled for a decode step", {"graphs": recipes})


def _warm_up(asked: BenchRequest, variant: str) -> dict[str, list[float]]:
    """It needs processes of its own, with an empty recipe cache."""
    return _measure(rank.warm_up, replace(asked, variants=(variant,)), asked.tp_sizes[0])[variant]


def thresholds(probe: Probe | None) -> Figure:
    measured = costs.measured_rates(probe.costs) if probe else {}
    rates = costs.Rates(**measured)
    tokens: Samples = {
        mode: {weights: [costs.qk_norm_tokens(rates, size, mode == "safe")] for weights, size in _WEIGHTS.items()}
        for mode in ("safe", "auto")
    }
    inputs = ", ".join(
        f"{name} {value:g} ({'probe' if name in measured else 'default'})" for name, value in rates._asdict().items()
    )
    notes = [
        f"Inputs: {inputs}.",
        "For mode safe and FP8 weights, set the same values on every rank:",
        f"export HPU_TP_ISOLATE_BYTES={costs.isolate_bytes(rates)} HPU_TP_QK_NORM_TOKENS={costs.qk_norm_tokens(rates)}",
    ]
    if probe and probe.emulated:
        notes.insert(0, "This probe ran on the emulator, so these values are not for a Gaudi.")
    title = "Tokens up to which the replicated q/k norm pays, by mode and weights"
    return Figure([Table.of(title, "estimated", tokens)], notes=notes)


def device(asked: BenchRequest) -> Figure:
    rows = {
        name: {"step p50, ms": times, "step p99, ms": [float(np.percentile(times, 99))], **_warm_up(asked, name)}
        for name, times in _measure(rank.steps, asked, asked.tp_sizes[0])["ms"].items()
    }
    title = f"{asked.model.name}, batch {asked.batch}, TP {asked.tp_sizes[0]}"
    if _on_gaudi(asked):
        return Figure([Table.of(title, "timed-on-Gaudi", rows)])
    note = "This ran on the emulator. Its times and memory say nothing about a Gaudi."
    return Figure([Table.of(title, "timed-on-CPU", rows)], [note])


def run_bench(
    asked: BenchRequest, names: Sequence[str], probe: Probe | None, on_progress: Callable[[str, int, int], None]
) -> BenchReport:
    """A figure whose ranks fail costs none of the others."""
    measures = {"launches": launches, "graphs": graphs, "thresholds": lambda _: thresholds(probe), "device": device}
    figures, failures = {}, {}
    for done, name in enumerate(names):
        on_progress(f"Measuring {name}", done, len(names))
        try:
            figures[name] = measures[name](asked)
        except HpuTpError as error:
            if isinstance(error, InputError) and not figures:
                raise
            failures[name] = str(error)
    return BenchReport(describe_machine(), figures, failures)
