"""Each figure: the jobs that it runs, its tables, and its targets."""

import os
from collections.abc import Callable, Sequence

from hpu_tp.analysis import costs
from hpu_tp.checks.bench.job import (
    AUTO,
    FLOOR,
    FUSED_ONLY,
    PR_2228,
    REORDERING_GATHER,
    SAFE,
    SAFE_ADAPTIVE,
    STOCK,
    VARIANTS,
    Samples,
)
from hpu_tp.checks.bench.results import (
    Figure,
    Report,
    Source,
    Spread,
    Table,
    Target,
    describe_machine,
    differences,
    percentile,
    ratios,
)
from hpu_tp.checks.bench.session import Session
from hpu_tp.checks.bench.thresholds import thresholds
from hpu_tp.errors import HpuTpError, InputError

_LINEAR = 1.25
"""How much dearer a layer may be at ten times the depth. Quadratic growth would make it ten times."""
_WIDER = 4
_ALL_LAYERS = 1000
_TINY = 1e-9  # A very small model may fit in memory that the process already had.


def launches(session: Session) -> Figure:
    counts: Samples = {}
    for tp in session.tp_sizes:
        measured = session.measure("minimax", nproc=tp)
        counts |= {f"TP {tp}, {operands}": row for operands, row in measured.samples.items()}
    source = measured.counted
    over_floor = max(100 * (row[AUTO][0] / row[FLOOR][0] - 1) for row in counts.values())
    gain = min(row[PR_2228][0] / row[AUTO][0] for row in counts.values())
    return Figure(
        [_table(f"Launches per decode step: {session.workload}", source, _transposed(counts))],
        [
            Target.at_most(2, "auto's launches above the floor, %, worst case", source, [over_floor]),
            Target.at_least(1.9, "PR 2228's launches over auto's, worst case", source, [gain]),
        ],
    )


def patterns(session: Session) -> Figure:
    """A step has a fixed few launches with no collective, so the growth from one layer to all gives the rate."""
    variants = (STOCK, SAFE, AUTO)
    whole, one = (session.measure("patterns", variants=variants, layers=layers) for layers in (_ALL_LAYERS, 1))
    rates = [
        (row[AUTO][0] - one.samples[name][AUTO][0]) / (row[FLOOR][0] - one.samples[name][FLOOR][0])
        for name, row in whole.samples.items()
    ]
    title = f"Launches per decode step: layer patterns of other models, TP {session.tp_sizes[0]}"
    target = Target.at_most(1, "auto's launches per collective in the layers, worst case", whole.counted, [max(rates)])
    return Figure([_table(title, whole.counted, whole.samples)], [target])


def calls(session: Session) -> Figure:
    samples: Samples = {}
    for backend, where in ((session.backend, "lazy device"), ("gloo", "no bridge")):
        measured = session.measure("calls", 50, backend=backend)
        samples |= {f"{collective}, {where}": row for collective, row in measured.samples.items()}
    targets = [
        Target.at_most(0.8, f"Python time of {name}, over stock's", "timed-on-CPU", ratios(row[SAFE], row[STOCK]))
        for name, row in samples.items()
        if not name.startswith(REORDERING_GATHER)
    ]
    return Figure(
        [_table("Python time of one call on a group that does nothing, µs", "timed-on-CPU", samples)], targets
    )


def gloo(session: Session) -> Figure:
    cases: dict[str, dict[str, int]] = {"as given": {}}
    if hasattr(os, "SCHED_BATCH"):
        cases["SCHED_BATCH"] = {"batch_scheduling": True}
    if not session.model:
        cases[f"{_WIDER} times as wide"] = {"width": _WIDER}
    variants = (STOCK, FUSED_ONLY, SAFE, SAFE_ADAPTIVE)
    samples = {
        case: session.measure("steps", 15, backend="gloo", variants=variants, **changes).samples["ms"]
        for case, changes in cases.items()
    }
    gains = {case: ratios(row[STOCK], row[SAFE_ADAPTIVE]) for case, row in samples.items()}
    title = f"Wall time of a decode step on {session.tp_sizes[0]} gloo ranks, ms: {session.workload}"
    table = {case: {**row, "stock over adaptive": gains[case]} for case, row in samples.items()}
    target = Target.at_least(1.5, "gloo step: the split norm's time over adaptive's", "timed-on-CPU", gains["as given"])
    return Figure([_table(title, "timed-on-CPU", _transposed(table))], [target])


def tracing(session: Session) -> Figure:
    samples = session.measure("tracing", 15).samples
    (row,) = samples.values()
    extra = differences(row["traced"], row["not traced"])
    return Figure(
        [_table(f"Host time per op during capture, µs: {session.workload}", "timed-on-CPU", samples)],
        [Target.at_most(25, "What tracing adds to an op, µs", "timed-on-CPU", extra)],
    )


def graphs(session: Session) -> Figure:
    starts = {name: session.measure("warm_up", variants=(name,)) for name in (STOCK, PR_2228, SAFE, AUTO)}
    recipes = {name: start.samples[name]["recipes"] for name, start in starts.items()}
    source = starts[STOCK].counted
    return Figure(
        [_table(f"Distinct graphs compiled for a decode step: {session.workload}", source, {"graphs": recipes})],
        [
            Target.at_most(recipes[STOCK][0], f"Graphs compiled by {name}", source, recipes[name])
            for name in (SAFE, AUTO)
        ],
    )


def emulator(session: Session) -> Figure:
    samples = session.measure("emulator", 9, backend="emulator", nproc=1, model=None).samples
    (row,) = samples.values()
    extra = differences(row["emulator"], row["eager CPU"])
    return Figure(
        [_table("Time per op of the narrow MiniMax-M2 on one rank, without graphs, µs", "timed-on-CPU", samples)],
        [Target.at_most(60, "What the emulator adds to an op, µs", "timed-on-CPU", extra)],
    )


def batch(session: Session) -> Figure:
    measured, rates = session.measure("batches", 5, nproc=1), costs.Rates()
    estimates = {
        tokens: {
            "isolate": [costs.isolation_us(rates, int(tokens) * costs.HIDDEN * costs.BF16)],
            "replicate, FP8": [costs.replication_us(rates, int(tokens))],
            "replicate, bf16": [costs.replication_us(rates, int(tokens), weight_bytes=costs.BF16)],
        }
        for tokens in measured.samples
    }
    title = f"Extra µs by tokens in the batch, at the real width and TP {costs.DEFAULT_TP}"
    return Figure(
        [
            _table(title, measured.timed, measured.samples),
            _table("The same by the cost model, for a Gaudi 2", "estimated", estimates),
        ]
    )


def depth(session: Session) -> Figure:
    samples = session.measure("depth", 3, model=None).samples
    (shallow, first), *_, (deep, last) = samples.items()
    targets = [
        Target.at_most(
            _LINEAR,
            f"Cost of a layer at {deep} over that at {shallow}: {column.partition(',')[0]}",
            "timed-on-CPU",
            ratios(last[column], [max(value, _TINY) for value in first[column]]),
        )
        for column in first
    ]
    title = f"Host memory and CPU time per layer in mode auto: the narrow MiniMax-M2, TP {session.tp_sizes[0]}"
    return Figure([_table(title, "timed-on-CPU", samples)], targets)


def device(session: Session) -> Figure:
    """Steps are interleaved in one process. A warm-up needs a process of its own, with an empty recipe cache."""
    steps = session.measure("steps", 300)
    rows: Samples = {}
    for name in VARIANTS:
        times = steps.samples["ms"][name]
        start = session.measure("warm_up", variants=(name,)).samples[name]
        rows[name] = {"step p50, ms": times, "step p99, ms": [percentile(times, 99)], **start}
    notes = [] if steps.on_gaudi else ["This ran on the emulator. Its times and memory say nothing about a Gaudi."]
    return Figure([_table(f"{session.workload}, TP {session.tp_sizes[0]}", steps.timed, rows)], notes=notes)


FIGURES: dict[str, Callable[[Session], Figure]] = {
    figure.__name__: figure
    for figure in (launches, patterns, calls, gloo, tracing, graphs, emulator, batch, thresholds, depth, device)
}
ON_GAUDI = ("launches", "graphs", "thresholds", "device")
ON_EMULATOR = tuple(name for name in FIGURES if name != "device")


def run_bench(session: Session, names: Sequence[str], on_progress: Callable[[str, int, int], None]) -> Report:
    """A figure whose ranks fail costs none of the others."""
    figures, failures = {}, {}
    for done, name in enumerate(names):
        on_progress(f"Measuring {name}", done, len(names))
        try:
            figures[name] = FIGURES[name](session)
        except HpuTpError as error:
            if isinstance(error, InputError) and not figures:
                raise
            failures[name] = str(error)
    return Report(describe_machine(), figures, failures)


def _table(title: str, source: Source, samples: Samples) -> Table:
    rows = {row: {column: Spread.of(taken) for column, taken in cells.items()} for row, cells in samples.items()}
    return Table(title, source, rows)


def _transposed(samples: Samples) -> Samples:
    columns = next(iter(samples.values()))
    return {column: {row: cells[column] for row, cells in samples.items()} for column in columns}
