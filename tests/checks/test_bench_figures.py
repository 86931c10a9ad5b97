"""Every figure at a small size. Times are only checked to be there."""

import contextlib
import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from hpu_tp.checks.bench import figures, rank
from hpu_tp.checks.bench.rank import BenchRequest, check_equal, interleaved
from hpu_tp.checks.bench.results import Spread, Table
from hpu_tp.checks.built_in import AUTO_ADAPTIVE, VARIANTS, BuiltIn
from hpu_tp.errors import HpuTpError
from hpu_tp.watchdog import watch as watchdog
from tests.ranks import run_on_ranks

LAYERS = 2
COUNTING = {"PT_HPU_ENABLE_CACHE_METRICS": "1"}


@pytest.fixture(autouse=True)
def nothing_measured_yet():
    figures._measure.cache_clear()


def small(backend="emulator", layers=LAYERS):
    return BenchRequest(backend, BuiltIn(None, layers), tp_sizes=(2,), batch=2, rounds=2)


def bench(chosen, names):
    report = figures.run_bench(chosen, names, None, lambda *_: None)
    assert report.failures == {}
    return report.figures


def jobs_done_by(run):
    return lambda work, asked, *_: SimpleNamespace(finish=lambda: run(work, asked))


def measure_here(work, asked):
    rank.joined_world = contextlib.nullcontext
    return next(work(asked))


def in_these_ranks(plans):
    """Runs all the jobs here, which saves starting ranks for each."""
    figures.Job = jobs_done_by(lambda work, asked: [measure_here(work, asked)])
    return {name: figure for chosen, names in plans for name, figure in bench(chosen, names).items()}


@pytest.fixture(scope="module")
def found():
    plans = [(small("gaudi", layers=1), ["device"]), (small(), ["launches"])]
    return run_on_ranks(in_these_ranks, 2, plans, env=COUNTING)[0]


def medians(figure, table=0):
    return {name: [cell.median for cell in row.values()] for name, row in figure.tables[table].rows.items()}


def test_minimax_launches(found):
    # For each layer with bf16 and with FP8 operands, and for the rest of the step.
    expected = {
        "fork": (9, 10, 6),
        "fork_no_layer_marks": (9, 10, 6),
        "fork_fused": (7, 8, 6),
        "unguarded": (4, 6, 4),
        "safe_fused": (6, 6, 6),
        "safe_adaptive": (4, 4, 6),
        "auto_adaptive": (2, 2, 4),
        "floor: collectives": (2, 2, 2),
    }
    assert medians(found["launches"]) == {
        name: [bf16 * LAYERS + rest, fp8 * LAYERS + rest] for name, (bf16, fp8, rest) in expected.items()
    }


def test_the_gaudi_figure_runs_on_the_emulator_and_is_not_passed_off_as_a_gaudis(found):
    (table,) = found["device"].tables
    assert table.source == "timed-on-CPU"
    assert "say nothing about a Gaudi" in found["device"].notes[0]
    assert list(table.rows) == list(VARIANTS)
    assert list(table.rows[AUTO_ADAPTIVE]) == [
        "step p50, ms",
        "step p99, ms",
        "warm-up, s",
        "recipes",
        "peak memory, MiB",
    ]
    for p50, p99, warm_up, _recipes, memory in medians(found["device"]).values():
        assert p99 >= p50 > 0
        assert warm_up > 0 and memory > 0


def test_a_real_bridge_is_labelled_as_one_and_the_worst_rank_counts(monkeypatch):
    def run(work, asked):
        row = {"ms": "fork", "fork": "recipes"}
        return [{name: {column: taken} for name, column in row.items()} for taken in ([1, 5], [3, 2])]

    monkeypatch.setattr(figures, "Job", jobs_done_by(run))
    (timed,), (counted,) = (figure.tables for figure in bench(small("gaudi"), ["device", "launches"]).values())
    assert timed.rows["fork"]["step p50, ms"] == Spread(4, 3.5, 4.5, 2)
    assert (timed.source, counted.source) == ("timed-on-Gaudi", "counted-on-Gaudi")
    assert bench(small(), ["device"])["device"].tables[0].source == "timed-on-CPU"


def test_graphs_are_counted_in_fresh_processes(monkeypatch):
    monkeypatch.setattr(figures, "Job", jobs_done_by(lambda *job: run_on_ranks(measure_here, 2, *job)))
    figure = bench(small(layers=3), ["graphs"])["graphs"]
    # auto's: the embedding, the first attention, any later attention, the MoE, the final norm, the logits, their order.
    assert medians(figure) == {"graphs": [11, 9, 8, 7]}


def test_a_failed_figure_costs_no_other(monkeypatch):
    def die(*_):
        raise HpuTpError("a rank died")

    monkeypatch.setattr(figures, "Job", jobs_done_by(die))
    report = figures.run_bench(small(), ["launches", "thresholds"], None, lambda *_: None)
    assert (report.failures, list(report.figures)) == ({"launches": "a rank died"}, ["thresholds"])


def test_times_of_wrong_answers_are_refused():
    with pytest.raises(HpuTpError, match="fast and fork give different logits"):
        check_equal({"fork": torch.arange(3.0), "fast": torch.tensor([0, 1, 2.1])})


def test_the_variants_take_turns_and_warm_ups_are_dropped():
    order = []
    actions = {name: lambda name=name: order.append(name) for name in "abc"}
    clock = itertools.accumulate(itertools.count())  # The nth action takes 2n - 1 seconds.
    samples = interleaved(actions, rounds=2, clock=lambda: next(clock))
    assert samples == {"a": [15e3, 19e3], "b": [17e3, 21e3], "c": [13e3, 23e3]}
    assert "".join(order) == "abcbcacababc"


def test_spreads():
    table = Table.of("", "estimated", {"row": {"five": [5, 1, 3, 2, 4], "one": [7]}})
    assert table.rows == {"row": {"five": Spread(3, 2, 4, 5), "one": Spread(7, 7, 7, 1)}}


def is_recorded(folder, opts_out):
    original = dist.ProcessGroup.allreduce
    watchdog.report_to(folder, 0)
    if opts_out:
        watchdog.record_nothing()
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return dist.ProcessGroup.allreduce is not original


@pytest.mark.parametrize("opts_out", [False, True])
def test_a_rank_can_keep_the_hang_recorder_out_of_its_times(tmp_path, opts_out):
    assert run_on_ranks(is_recorded, 1, tmp_path, opts_out, emulate=False) == [not opts_out]
