"""Faults that Gaudi users have reported, each beside its corrected form, held against the emulator's counts."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hpu_tp
from hpu_tp import bridge
from hpu_tp.analysis.explain import explain
from hpu_tp.checks.analyze import failures
from hpu_tp.emulator import COUNTS
from hpu_tp.tracing.tracer import Tracer
from tests.ranks import run_on_ranks
from tests.recording import COUNTING, line_of, recorded, report_of


def ramp(*shape, start=0.0):
    return (torch.arange(float(torch.Size(shape).numel())).view(shape) + start).sin().to("hpu")


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(context, partial):
        ops = torch.ops._c10d_functional
        return ops.wait_tensor(ops.all_reduce(partial, "sum", dist.group.WORLD.group_name))


class Chain(nn.Module):
    def __init__(self, independent):
        super().__init__()
        self.weight, self.independent = ramp(4, 4, start=dist.get_rank()), independent

    def forward(self, x):
        first = Sum.apply(x @ self.weight)
        second = Sum.apply((x if self.independent else first) @ self.weight.T)
        return Sum.apply((first + second) @ self.weight) + 1


def functional_sums(independent):
    model, reference = Chain(independent), nn.Tanh()
    for _ in range(8):  # Steps on the host, which are no part of the device's warm-up.
        reference(torch.ones(2))
    for step in range(4):
        model(ramp(2, 4, start=step)).cpu()


def kept_outputs(faulty):
    encoder, parts = bridge.wrap_in_hpu_graph(nn.Tanh()), []
    for chunk in range(3):
        part = encoder(ramp(3, 8, start=chunk))
        parts.append(part if faulty else part.clone())
    torch.cat(parts).cpu()


def sliced_arguments(faulty):
    head, store = bridge.wrap_in_hpu_graph(nn.Tanh()), ramp(24, 8)
    for at in range(0, 24, 2):
        window = store[at : at + 2] if faulty else store.index_select(0, torch.arange(at, at + 2).to("hpu"))
        head(window).cpu()


def unpadded_lengths(faulty):
    cache = ramp(64, 8)
    for length in range(3, 15):
        with hpu_tp.step():
            slots = torch.arange(length if faulty else 32).to("hpu")
            (cache.index_select(0, slots) * 0.5).cpu()


def uploads(faulty):
    table = ramp(8, 2)
    for _ in range(4):
        with hpu_tp.step():
            rows = [1, 3] if faulty else torch.tensor([1, 3]).to("hpu", non_blocking=True)
            (table[rows] + torch.ones(2).to("hpu", non_blocking=not faulty)).cpu()


def pipeline(faulty):
    x = ramp(4)
    for _ in range(4):
        with hpu_tp.step():
            for _ in range(1 + 2 * dist.get_rank() * faulty):
                x = x * 2
                bridge.mark_step()


def light_warm_up(faulty):
    """A sampler warms up for more steps than the model then serves."""
    sampler, model, x = nn.Tanh(), Chain(False), ramp(2, 4)
    for module in [sampler] * 20 * faulty + [model] * 5:
        module(x).cpu()


@torch.enable_grad()
def training(faulty):
    model = nn.Linear(4, 2).to("hpu")
    model = nn.parallel.DistributedDataParallel(model) if faulty else model
    for step in range(4):
        model(ramp(2, 4, start=step)).sum().backward()
        bridge.mark_step()


def with_a_gap():
    trace = hpu_tp.analyze(nothing_pending=True).trace
    tracer = Tracer(trace.events.append, sees_all=True)
    x = ramp(4)
    for _ in range(3):
        with hpu_tp.step():
            x = x * 2
            bridge.mark_step()
            dist.all_reduce(x)
            with torch.utils._python_dispatch._disable_current_modes():
                x = x + 1
            bridge.mark_step()
            dist.all_reduce(x)
    tracer.close()
    return trace


PROGRAMS = (
    functional_sums,
    kept_outputs,
    sliced_arguments,
    unpadded_lengths,
    uploads,
    pipeline,
    light_warm_up,
    training,
)


def counted(program, faulty):
    before = COUNTS.copy()
    program(faulty)
    bridge.synchronize()
    return COUNTS - before


@torch.no_grad()
def record_all():
    runs = {(one.__name__, faulty): recorded(counted, one, faulty) for one in PROGRAMS for faulty in (True, False)}
    return runs | {"gap": with_a_gap()}


@pytest.fixture(scope="module")
def ranks():
    return run_on_ranks(record_all, 2, env=COUNTING)


@pytest.fixture
def run(ranks):
    def report_and_counts(program, faulty=True):
        recordings = [rank[program.__name__, faulty] for rank in ranks]
        return report_of(recordings), recordings[0].result

    return report_and_counts


@pytest.mark.parametrize(
    ("program", "rule", "text", "accesses"),
    [
        (kept_outputs, "graph-output-overwritten", "part = ", ["replay", "cat"]),
        (sliced_arguments, "new-graph", "head(window)", ["capture", "at offset 16 instead of a view float32[2, 8] at"]),
        (unpadded_lengths, "new-recipe", "index_select", ["int64[3]", "int64[4]"]),
    ],
)
def test_the_fault_is_found_at_its_line_and_the_corrected_form_is_clean(run, program, rule, text, accesses):
    (faulty, _), (corrected, _) = run(program), run(program, False)
    [found] = faulty.findings + faulty.opportunities
    assert (found.rule, found.file, found.line) == (rule, __file__, line_of(program, text))
    assert all(words in place.what for words, place in zip(accesses, found.conflict, strict=True))
    assert corrected.findings + corrected.opportunities == []


@pytest.mark.parametrize("program", [sliced_arguments, unpadded_lengths])
@pytest.mark.parametrize("faulty", [True, False])
def test_captures_and_new_recipes_equal_the_emulators(run, program, faulty):
    report, counts = run(program, faulty)
    assert sum(kind.captures for kind in report.kinds) == counts["captures"]
    assert sum(kind.new_recipes for kind in report.kinds) == counts["new_recipes"]
    assert report.launches.whole_run == counts["launches"]


def test_a_program_that_captures_at_every_call_passes_no_limit(run):
    assert "each step captures" in failures(run(sliced_arguments)[0], max_launches=100)[0]
    assert failures(run(sliced_arguments, False)[0], max_launches=100) == []


def test_data_flows_through_functional_collectives_and_hidden_matmuls(run):
    (chain, counts), (pair, _) = run(functional_sums, False), run(functional_sums)
    assert (chain.launches.now, chain.launches.floor, chain.launches.whole_run) == (4, 4, counts["launches"])
    assert chain.opportunities == chain.gaps == []
    assert [kind.steps for kind in pair.kinds] == [9, 2, 1]
    assert (pair.launches.floor, [found.rule for found in pair.opportunities]) == (3, ["share-launch"])


@pytest.mark.parametrize(("faulty", "each"), [(True, 2), (False, 0)])
def test_blocking_uploads_are_counted(run, faulty, each):
    report, counts = run(uploads, faulty)
    assert [kind.per_step.blocking_uploads for kind in report.kinds if kind.is_headline] == [each]
    assert counts["blocking_uploads"] == 4 * each + 1
    assert {row.line for row in report.after_warm_up} == ({line_of(uploads, "table[rows]")} if faulty else set())


def test_ranks_that_differ_are_all_shown_and_the_busiest_is_the_headline(run):
    report, _ = run(pipeline)
    assert [(group.ranks, group.launches.now) for group in report.rank_groups] == [([0], 1), ([1], 3)]
    assert (report.launches.now, run(pipeline, False)[0].rank_groups) == (3, [])


@pytest.mark.parametrize("version", [1, 2])
def test_a_long_and_light_warm_up_is_not_the_headline(ranks, version):
    traces = [rank["light_warm_up", True].trace for rank in ranks]
    for trace in traces:
        trace.version = version  # Then it says nothing of new recipes.
    report = explain(traces, 0).report
    assert (report.launches.now, len(failures(report, max_launches=3))) == (4, 1)


def test_collectives_that_ddp_issues_are_a_gap(run):
    (shared, _), (alone, _) = run(training), run(training, False)
    assert ([gap.what for gap in shared.gaps], alone.gaps) == (["a collective in C++ or in a backward pass"], [])
    assert (shared.gaps[0].file, shared.gaps[0].line) == (__file__, line_of(training, ".backward()"))
    assert "has a gap" in failures(shared, max_launches=100)[0]


def test_no_advice_crosses_a_gap(ranks):
    report = explain([rank["gap"] for rank in ranks], 2**20).report
    assert [(site.verdict, site.rule) for site in report.sites] == [("keep", "trace-gap")] * 2
    assert (report.opportunities, len(report.gaps)) == ([], 1)
    assert "has a gap" in failures(report, max_launches=100)[0]
