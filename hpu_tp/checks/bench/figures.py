"""The figures of `hpu-tp bench` on the built-in MiniMax-M2."""

from collections.abc import Callable, Mapping

from hpu_tp.analysis import costs
from hpu_tp.checks.bench.results import BenchReport, Figure, Samples, Spread, Table, describe_machine, percentile
from hpu_tp.checks.bench.session import Session
from hpu_tp.checks.variants import AUTO_ADAPTIVE, SAFE_FUSED, STOCK, UNGUARDED, VARIANTS
from hpu_tp.errors import HpuTpError, InputError

_WEIGHTS = {"FP8": costs.FP8_BYTES, "bf16": costs.BF16_BYTES}


def launches(session: Session) -> Figure:
    counts: Samples = {}
    for tp in session.tp_sizes:
        measured = session.measure("launches", nproc=tp, counts_launches=True)
        counts |= {f"TP {tp}, {operands}": row for operands, row in measured.samples.items()}
    return Figure([Table.of(f"Launches per decode step: {session.workload}", measured.counted, transposed(counts))])


def graphs(session: Session) -> Figure:
    starts = {
        name: session.measure("warm_up", variants=(name,)) for name in (STOCK, UNGUARDED, SAFE_FUSED, AUTO_ADAPTIVE)
    }
    recipes = {name: start.samples[name]["recipes"] for name, start in starts.items()}
    title = f"Distinct graphs compiled for a decode step: {session.workload}"
    return Figure([Table.of(title, starts[STOCK].counted, {"graphs": recipes})])


def thresholds(session: Session) -> Figure:
    probe = session.probe
    measured = costs.measured_rates(probe.costs) if probe else {}
    rates = costs.Rates(**measured)
    tokens = {
        mode: {
            weights: Spread.of([costs.qk_norm_tokens(rates, weight_bytes, mode == "safe")])
            for weights, weight_bytes in _WEIGHTS.items()
        }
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
    return Figure([Table("HPU_TP_QK_NORM_TOKENS by mode and weights", "estimated", tokens)], notes=notes)


def device(session: Session) -> Figure:
    """Steps are interleaved in one process. A warm-up needs a process of its own, with an empty recipe cache."""
    steps = session.measure("steps", 300)
    rows: Samples = {}
    for name in VARIANTS:
        times = steps.samples["ms"][name]
        start = session.measure("warm_up", variants=(name,)).samples[name]
        rows[name] = {"step p50, ms": times, "step p99, ms": [percentile(times, 99)], **start}
    notes = [] if steps.on_gaudi else ["This ran on the emulator. Its times and memory say nothing about a Gaudi."]
    return Figure([Table.of(f"{session.workload}, TP {session.tp_sizes[0]}", steps.timed, rows)], notes=notes)


FIGURES: dict[str, Callable[[Session], Figure]] = {
    figure.__name__: figure for figure in (launches, graphs, thresholds, device)
}


def run_bench(
    session: Session, chosen: Mapping[str, Callable[[Session], Figure]], on_progress: Callable[[str, int, int], None]
) -> BenchReport:
    """A figure whose ranks fail costs none of the others."""
    figures, failures = {}, {}
    for done, (name, measure) in enumerate(chosen.items()):
        on_progress(f"Measuring {name}", done, len(chosen))
        try:
            figures[name] = measure(session)
        except HpuTpError as error:
            if isinstance(error, InputError) and not figures:
                raise
            failures[name] = str(error)
    return BenchReport(describe_machine(), figures, failures)


def transposed(samples: Samples) -> Samples:
    columns = next(iter(samples.values()))
    return {column: {row: cells[column] for row, cells in samples.items()} for column in columns}
