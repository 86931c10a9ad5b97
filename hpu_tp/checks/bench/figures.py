"""The figures of `hpu-tp bench` on the built-in MiniMax-M2, and the ranks that measure them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hpu_tp import bridge
from hpu_tp.analysis import costs
from hpu_tp.checks.bench import rank
from hpu_tp.checks.bench.rank import Measurement
from hpu_tp.checks.bench.results import BenchReport, Figure, Samples, Source, Table, describe_machine, percentile
from hpu_tp.checks.built_in import AUTO_ADAPTIVE, FORK, SAFE_FUSED, UNGUARDED, BuiltIn
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.launch.job import Backend, Job
from hpu_tp.plans.probe_file import Probe
from hpu_tp.version import is_emulated
from hpu_tp.watchdog.supervisor import DEFAULT_SECONDS

_WEIGHTS = {"FP8": costs.FP8_BYTES, "bf16": costs.BF16_BYTES}


@dataclass
class Session:
    """The choices for one benchmark. Launches are counted at each of `tp_sizes`, and the rest runs at the first."""

    backend: Backend
    model: BuiltIn
    tp_sizes: tuple[int, ...]
    batch: int
    rounds: int | None = None
    probe: Probe | None = None
    _done: dict[Measurement, Samples] = field(default_factory=dict)

    @property
    def workload(self) -> str:
        return f"{self.model.name}, batch {self.batch}"

    @property
    def on_gaudi(self) -> bool:
        return self.backend == "gaudi" and not is_emulated(bridge.version())

    @property
    def counted(self) -> Source:
        return "counted-on-Gaudi" if self.on_gaudi else "counted-on-emulator"

    @property
    def timed(self) -> Source:
        return "timed-on-Gaudi" if self.on_gaudi else "timed-on-CPU"

    def measure(self, function: Callable[[Measurement], Samples], rounds: int = 1, **changes: Any) -> Samples:
        """The highest of any rank, for each sample. `rounds` is the figure's own default. Nothing is measured twice."""
        fields = {"backend": self.backend, "nproc": self.tp_sizes[0], "model": self.model, **changes}
        name = f"{function.__module__}:{function.__name__}"
        asked = Measurement(measure=name, rounds=self.rounds or rounds, batch=self.batch, **fields)
        if asked not in self._done:
            self._done[asked] = _highest(run_ranks(asked))
        return self._done[asked]


def run_ranks(asked: Measurement) -> list[Samples]:
    env = {"HPU_TP_TRACE": "", "HPU_TP_WATCHDOG": ""}
    if asked.backend != "gaudi":
        env["OMP_NUM_THREADS"] = "1"
    env |= {**bridge.lazy_collective_flags(), "PT_HPU_ENABLE_CACHE_METRICS": str(int(asked.counts_launches))}
    return Job(rank.measure_on_rank, asked, asked.nproc, asked.backend == "emulator", env, DEFAULT_SECONDS).finish()


def _highest(by_rank: list[Samples]) -> Samples:
    return {
        row: {
            column: [max(ranks) for ranks in zip(*(samples[row][column] for samples in by_rank), strict=True)]
            for column in columns
        }
        for row, columns in by_rank[0].items()
    }


def launches(session: Session) -> Figure:
    counts = {
        f"TP {tp}, {operands}": row
        for tp in session.tp_sizes
        for operands, row in session.measure(rank.launches, nproc=tp, counts_launches=True).items()
    }
    return Figure([Table.of(f"Launches per decode step: {session.workload}", session.counted, transposed(counts))])


def graphs(session: Session) -> Figure:
    recipes = {name: _warm_up(session, name)["recipes"] for name in (FORK, UNGUARDED, SAFE_FUSED, AUTO_ADAPTIVE)}
    title = f"Distinct graphs compiled for a decode step: {session.workload}"
    return Figure([Table.of(title, session.counted, {"graphs": recipes})])


def _warm_up(session: Session, variant: str) -> dict[str, list[float]]:
    """It needs processes of its own, with an empty recipe cache."""
    return session.measure(rank.warm_up, variants=(variant,))[variant]


def thresholds(session: Session) -> Figure:
    probe = session.probe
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


def device(session: Session) -> Figure:
    rows = {
        name: {"step p50, ms": times, "step p99, ms": [percentile(times, 99)], **_warm_up(session, name)}
        for name, times in session.measure(rank.steps, 300)["ms"].items()
    }
    notes = [] if session.on_gaudi else ["This ran on the emulator. Its times and memory say nothing about a Gaudi."]
    return Figure([Table.of(f"{session.workload}, TP {session.tp_sizes[0]}", session.timed, rows)], notes=notes)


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
