"""The figures that matter to hpu_tp's developers, and the targets that they are held to."""

import os
from collections.abc import Callable, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from benchmarks.figures import rank
from benchmarks.figures.rank import REORDERING_GATHER, differences
from hpu_tp.analysis import costs
from hpu_tp.checks.bench import figures as product
from hpu_tp.checks.bench.figures import Session, transposed
from hpu_tp.checks.bench.rank import FLOOR, steps
from hpu_tp.checks.bench.results import Figure, Samples, Source, Spread, Table
from hpu_tp.checks.built_in import AUTO_ADAPTIVE, SAFE_ADAPTIVE, SAFE_FUSED, STOCK, STOCK_FUSED, UNGUARDED, BuiltIn

_LINEAR = 1.25
"""How much dearer a layer may be at ten times the depth. Quadratic growth would make it ten times."""
_WIDER = 4
_ALL_LAYERS = 1000
_TINY = 1e-9  # A very small model may fit in memory that the process already had.


class Target(Struct, frozen=True):
    what: str
    source: Source
    value: Spread
    bound: Literal["at most", "at least"]
    limit: float
    met: bool

    @classmethod
    def at_most(cls, limit: float, what: str, source: Source, samples: Sequence[float]) -> "Target":
        value = Spread.of(samples)
        return cls(what, source, value, "at most", limit, value.median <= limit)

    @classmethod
    def at_least(cls, limit: float, what: str, source: Source, samples: Sequence[float]) -> "Target":
        value = Spread.of(samples)
        return cls(what, source, value, "at least", limit, value.median >= limit)


class JudgedFigure(Figure, frozen=True):
    targets: Sequence[Target] = ()


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    """Round by round, so that whatever slowed a whole round cancels."""
    return [above / below for above, below in zip(numerators, denominators, strict=True)]


def _judged(tables: list[Table], targets: list[Target]) -> JudgedFigure:
    return JudgedFigure(tables, targets=targets)


def launches(session: Session) -> JudgedFigure:
    [table] = product.launches(session).tables
    auto, floor, unguarded = ([c.median for c in table.rows[row].values()] for row in (AUTO_ADAPTIVE, FLOOR, UNGUARDED))
    over_floor, gain = 100 * (max(ratios(auto, floor)) - 1), min(ratios(unguarded, auto))
    targets = [
        Target.at_most(2, "auto's launches above the floor, %, worst case", table.source, [over_floor]),
        Target.at_least(1.9, "unguarded's launches over auto's, worst case", table.source, [gain]),
    ]
    return _judged([table], targets)


def graphs(session: Session) -> JudgedFigure:
    [table] = product.graphs(session).tables
    recipes = {name: cell.median for name, cell in table.rows["graphs"].items()}
    targets = [
        Target.at_most(recipes[STOCK], f"Graphs compiled by {name}", table.source, [recipes[name]])
        for name in (SAFE_FUSED, AUTO_ADAPTIVE)
    ]
    return _judged([table], targets)


def patterns(session: Session) -> JudgedFigure:
    """A step has a fixed few launches with no collective, so the growth from one layer to all gives the rate."""
    variants = (STOCK, SAFE_FUSED, AUTO_ADAPTIVE)
    whole, one = (
        session.measure(rank.patterns, variants=variants, model=BuiltIn(None, layers), counts_launches=True)
        for layers in (_ALL_LAYERS, 1)
    )
    rates = [
        (row[AUTO_ADAPTIVE][0] - one[name][AUTO_ADAPTIVE][0]) / (row[FLOOR][0] - one[name][FLOOR][0])
        for name, row in whole.items()
    ]
    title = f"Launches per decode step: layer patterns of other models, TP {session.tp_sizes[0]}"
    target = Target.at_most(
        1, "auto's launches per collective in the layers, worst case", session.counted, [max(rates)]
    )
    return _judged([Table.of(title, session.counted, whole)], [target])


def calls(session: Session) -> JudgedFigure:
    samples: Samples = {}
    for backend, where in ((session.backend, "lazy device"), ("gloo", "no bridge")):
        measured = session.measure(rank.calls, 50, backend=backend)
        samples |= {f"{collective}, {where}": row for collective, row in measured.items()}
    targets = [
        Target.at_most(0.8, f"Python time of {name}, over stock's", "timed-on-CPU", ratios(row[SAFE_FUSED], row[STOCK]))
        for name, row in samples.items()
        if not name.startswith(REORDERING_GATHER)
    ]
    return _judged(
        [Table.of("Python time of one call on a group that does nothing, µs", "timed-on-CPU", samples)], targets
    )


def gloo(session: Session) -> JudgedFigure:
    cases = {"as given": (steps, session.model)}
    if hasattr(os, "SCHED_BATCH"):
        cases["SCHED_BATCH"] = rank.steps_with_batch_threads, session.model
    if not session.model.folder:
        cases[f"{_WIDER} times as wide"] = steps, replace(session.model, width=_WIDER)
    variants = (STOCK, STOCK_FUSED, SAFE_FUSED, SAFE_ADAPTIVE)
    samples = {
        case: session.measure(measure, 15, backend="gloo", variants=variants, model=model)["ms"]
        for case, (measure, model) in cases.items()
    }
    gains = {case: ratios(row[STOCK], row[SAFE_ADAPTIVE]) for case, row in samples.items()}
    title = f"Wall time of a decode step on {session.tp_sizes[0]} gloo ranks, ms: {session.workload}"
    table = {case: {**row, "stock over adaptive": gains[case]} for case, row in samples.items()}
    target = Target.at_least(1.5, "gloo step: the split norm's time over adaptive's", "timed-on-CPU", gains["as given"])
    return _judged([Table.of(title, "timed-on-CPU", transposed(table))], [target])


def tracing(session: Session) -> JudgedFigure:
    samples = session.measure(rank.tracing, 15)
    (row,) = samples.values()
    extra = differences(row["traced"], row["not traced"])
    return _judged(
        [Table.of(f"Host time per op during capture, µs: {session.workload}", "timed-on-CPU", samples)],
        [Target.at_most(25, "What tracing adds to an op, µs", "timed-on-CPU", extra)],
    )


def emulator(session: Session) -> JudgedFigure:
    samples = session.measure(rank.emulator, 9, backend="emulator", nproc=1, model=BuiltIn(None, session.model.layers))
    (row,) = samples.values()
    extra = differences(row["emulator"], row["eager CPU"])
    return _judged(
        [Table.of("Time per op of the narrow MiniMax-M2 on one rank, without graphs, µs", "timed-on-CPU", samples)],
        [Target.at_most(60, "What the emulator adds to an op, µs", "timed-on-CPU", extra)],
    )


def depth(session: Session) -> JudgedFigure:
    samples = session.measure(rank.depth, 3, model=BuiltIn(None, session.model.layers))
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
    return _judged([Table.of(title, "timed-on-CPU", samples)], targets)


def isolation(session: Session) -> JudgedFigure:
    measured, rates = session.measure(rank.isolation, 5, nproc=1), costs.Rates()
    estimates = {
        tokens: {"isolate": [costs.isolation_us(rates, int(tokens) * costs.HIDDEN * costs.BF16_BYTES)]}
        for tokens in measured
    }
    tables = [
        Table.of("What the isolating op adds at the real width, µs by tokens", session.timed, measured),
        Table.of("The same by the cost model, for a Gaudi 2", "estimated", estimates),
    ]
    return _judged(tables, [])


FIGURES: dict[str, Callable[[Session], Figure]] = {
    figure.__name__: figure for figure in (launches, patterns, graphs, calls, gloo, tracing, emulator, isolation, depth)
}
