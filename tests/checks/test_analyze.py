"""Whole programs, recorded on forked ranks and held against the emulator's count of launches."""

import itertools
import runpy
import sys
import time
from unittest import mock

import msgspec
import pytest
import torch
import torch.distributed as dist

import hpu_tp
from hpu_tp import bridge
from hpu_tp.analysis.explain import explain
from hpu_tp.analysis.trace_file import load_traces
from hpu_tp.checks.analyze import failures, note_endings
from hpu_tp.checks.reference import write_random_checkpoint
from hpu_tp.launch.ranks import Outcome
from hpu_tp.reports.analysis_words import notes
from hpu_tp.tracing.program import record_program
from tests.ranks import run_on_ranks
from tests.recording import COUNTING, EXAMPLES, line_of, recorded, report_of
from tests.watchdog.supervised import supervised

LAYERS = 3


def stock_minimax(checkpoint):
    def run(*options):
        sys.argv = ["", "--model", str(checkpoint), *options]
        runpy.run_path(str(EXAMPLES / "stock_minimax.py"))

    with mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT):
        return {"graphs": recorded(run), "no graphs": recorded(run, "--no-graphs")}


@pytest.fixture(scope="module")
def minimax(tmp_path_factory):
    checkpoint = tmp_path_factory.mktemp("checkpoint")
    write_random_checkpoint(checkpoint, num_hidden_layers=LAYERS)
    return run_on_ranks(stock_minimax, 2, checkpoint, env=COUNTING)


@pytest.mark.parametrize("variant", ["graphs", "no graphs"])
def test_stock_minimax_takes_nine_launches_a_layer_and_four_with_the_advice(minimax, variant):
    recordings = [rank[variant] for rank in minimax]
    report = report_of(recordings)
    assert report.launches.whole_run == recordings[0].launches
    assert (report.layer.module, report.layer.launches_before, report.layer.launches_after) == ("layers.1", 9, 4)
    # Outside the layers: the embedding's sum, the logits' gather, and the compute that ends the graph or the step.
    around = {"graphs": 6, "no graphs": 5}[variant]
    assert (report.launches.now, report.launches.advised) == (9 * LAYERS + around, 4 * LAYERS + around - 2)
    assert sum(row.launches_per_step for row in report.breaks) == report.launches.now
    assert {row.per_step for row in report.breaks if row.module == "layers.*.attention"} == {LAYERS}
    assert all(
        "/models/" in row.file or "/examples/" in row.file or row.cause == "synchronize" for row in report.breaks
    )
    assert report.findings == []
    assert sorted(found.rule for found in report.opportunities) == ["share-launch", "view-operand"]


def test_the_benchmark_repeats_a_decode_step_faithfully(minimax):
    trace = minimax[0]["no graphs"].trace
    repeated = runpy.run_path(str(EXAMPLES.parent / "benchmarks" / "analysis.py"))["repeated"](trace.events)
    longer = msgspec.structs.replace(trace, events=list(itertools.islice(repeated, 3 * len(trace.events))))
    original, (report, (rank,)) = explain([trace], 2**20).report, explain([longer], 2**20)
    assert set(rank.recorded.launches_by_step()[1:-1]) == {original.launches.now}
    assert (report.sites, report.findings, report.steps > 2 * original.steps) == (original.sites, [], True)


def through_the_communicator(mode):
    comm = hpu_tp.Communicator(settings=hpu_tp.Settings(mode=mode))
    x = torch.arange(6.0).add(comm.rank).to("hpu")
    for _ in range(3):
        with hpu_tp.step():
            x = comm.all_reduce(x * 0.5)
            x = comm.all_reduce((x + 1).view(2, 3)).view(-1)
            (comm.all_gather(x * 2) + 1).cpu()


def in_each_mode():
    return {mode: recorded(through_the_communicator, mode) for mode in ("safe", "auto")}


def test_the_communicators_breaks_belong_to_its_callers_lines():
    ranks = run_on_ranks(in_each_mode, 2, env=COUNTING)
    safe, auto = (report_of([rank[mode] for rank in ranks]) for mode in ("safe", "auto"))
    first = line_of(through_the_communicator, "x * 0.5")
    assert [(site.file, site.line) for site in safe.sites] == [(__file__, first + offset) for offset in range(3)]
    assert all("HPU_TP_MODE=auto" in site.change for site in safe.sites)
    assert (safe.steps, safe.launches.now, safe.launches.advised, auto.launches.now) == (3, 7, 4, 4)
    assert [safe.launches.whole_run, auto.launches.whole_run] == [recording.launches for recording in ranks[0].values()]
    assert [row.calls for report in (safe, auto) for row in report.breaks if row.cause == "synchronize"] == [
        1,
        1,
    ]  # Ours.
    assert auto.sites == safe.findings == auto.findings == []


def marked_sum():
    x = torch.arange(4.0).to("hpu") * 2
    bridge.mark_step()
    dist.all_reduce(x)
    return (x + 1).cpu()


def as_a_block(folder):
    with hpu_tp.analyze() as analysis:
        marked_sum()
    analysis.save(folder)
    return analysis.report()


@pytest.mark.parametrize(
    ("flags", "rule", "launches"),
    [
        ({}, "clean-operand", (3, 2)),
        ({"PT_HPU_ENABLE_LAZY_COLLECTIVES": "false"}, "direct-group", (2, 2)),
        ({"PT_HPU_LAZY_MODE": "0"}, "not-lazy", (0, 0)),
    ],
)
def test_a_block_reports_its_rank_and_saves_it_for_later(tmp_path, flags, rule, launches):
    own, _ = run_on_ranks(as_a_block, 2, tmp_path, env=flags)
    both = explain(load_traces(tmp_path), 2**20).report
    assert (own.ranks, both.ranks, own.world_size) == (1, 2, 2)
    for report in (own, both):
        assert [(site.line, site.rule) for site in report.sites] == [(line_of(marked_sum, "mark_step"), rule)]
        assert (report.launches.now, report.launches.advised) == launches
    assert any("PT_HPU_LAZY_MODE=1" in note for note in notes(both)) == (rule == "not-lazy")
    assert len(failures(both, max_launches=2)) == (rule != "direct-group")


def test_a_block_needs_the_bridge():
    with pytest.raises(hpu_tp.HpuTpError, match="import habana_frameworks"):
        hpu_tp.analyze()


def faulty(device, fault, folder):
    record_program(folder)
    rank, x = dist.get_rank(), torch.ones(4).to(device) * 2
    if fault == "dropped":
        out = torch.empty(8, device=device)
        dist.all_gather_into_tensor(out, x, async_op=True)
        if rank:
            del out
        bridge.mark_step()
    elif fault == "skipped":
        if rank == 0:
            dist.all_reduce(x)
        dist.broadcast(x, 0)
    else:
        work = dist.all_reduce(x, async_op=True)
        if rank == 0:
            work.wait()
        elif fault == "barrier":
            dist.barrier()
    time.sleep(100)


@pytest.mark.parametrize(
    ("fault", "rule", "text"),
    [
        ("dropped", "dropped-collective", "all_gather_into_tensor"),
        ("skipped", "ranks-disagree", "dist.all_reduce(x)"),
        ("barrier", "unflushed-collective", "work = "),
        ("asleep", "unflushed-collective", "work = "),
    ],
)
def test_ranks_that_are_killed_in_a_hang_leave_its_cause(tmp_path, fault, rule, text):
    ending = supervised(faulty, 2, fault, tmp_path, backend="hccl")
    traces = load_traces(tmp_path)
    note_endings(traces, Outcome((None, None), ending.hung))
    assert ending.diagnosis
    assert (rule, line_of(faulty, text)) in [(found.rule, found.line) for found in explain(traces, 0).report.findings]
