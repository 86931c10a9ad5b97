"""A compiled program's report, held against what torch's profiler and counters say of an unrecorded run."""

import collections
import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hpu_tp
from hpu_tp.analysis.explain import explain
from hpu_tp.emulator import COUNTS
from hpu_tp.reports import analysis_html
from hpu_tp.tracing import notes
from tests.ranks import run_on_ranks
from tests.recording import line_of, printed

ROWS = [2] * 7 + [3] * 4


class Layer(nn.Module):
    def forward(self, x):
        x = x.tanh() * (1 + dist.get_rank())
        dist.all_reduce(x)
        return x + 1


class Head(nn.Module):
    def forward(self, x):
        x = x * 2
        torch._dynamo.graph_break()
        return x - 1


def upload(rows):
    """Five uploads that block, and two that do not."""
    host = torch.arange(rows * 4.0).view(rows, 4)
    x = host.to("hpu")
    x.copy_(host + 1, True)
    x = x + host.to("hpu", torch.float32, True) + torch.empty_like(x).copy_(host * 3)
    x = x * torch.tensor([1.0, 2.0, 3.0, 4.0], device="hpu") + host.type_as(x)
    return x[torch.arange(rows).flip(0)]


def decode(recording):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    with hpu_tp.analyze() if recording else contextlib.nullcontext() as analysis, torch.inference_mode():
        model = nn.Sequential(*(torch.compile(part(), backend="eager", dynamic=False) for part in (Layer, Layer, Head)))
        for step, rows in enumerate(ROWS):
            before = COUNTS.copy()
            x = upload(rows)
            with torch.autograd.profiler.profile(enabled=step == 5) as profile:
                values = model(x).cpu().tolist()
            if step == 5:
                seen = collections.Counter(event.name.partition(":")[0] for event in profile.function_events)
        notes.replay_verdict("2", False, "it has a graph break")
    last = COUNTS - before
    counts = (
        seen["Torch-Compiled Region"],
        seen["TorchDynamo Cache Lookup"],
        last["collectives"],
        last["blocking_uploads"],
    )
    return (values, counts, torch._dynamo.utils.counters["stats"]["unique_graphs"]), analysis and analysis.trace


def without_and_with_recording():
    return decode(False)[0], *decode(True)


@pytest.fixture(scope="module")
def runs():
    return run_on_ranks(without_and_with_recording, 2, env={"PT_HPU_LAZY_MODE": "0"}, timeout=600)


@pytest.fixture(scope="module")
def report(runs):
    return explain([trace for _, _, trace in runs], 0).report


def test_recording_changes_no_value_and_no_graph(runs):
    assert [plain for plain, _, _ in runs] == [recorded for _, recorded, _ in runs]


def test_a_step_counts_what_torch_counts(runs, report):
    [step] = [kind.per_step for kind in report.kinds if kind.is_headline]
    assert (step.regions, step.guard_checks, step.collectives, step.blocking_uploads) == runs[0][0][1] == (4, 4, 2, 5)
    assert (step.graph_breaks, report.findings) == (1, [])


def test_blocking_uploads_have_their_lines(report):
    lines = {row.line for row in report.after_warm_up if row.what == "blocking upload"}
    assert lines == {line_of(upload, text) for text in ('to("hpu")', "host * 3", "type_as", "flip")}


def test_graph_breaks_and_failed_guards_have_their_lines(report):
    [graph_break] = report.compiled.graph_breaks
    assert (graph_break.file, graph_break.line) == (__file__, line_of(Head, "graph_break"))
    guards = {found.line: found.conflict[0].what for found in report.opportunities if found.rule == "recompilation"}
    assert "size mismatch at index 0. expected 2, actual 3" in guards[line_of(Layer, "def forward")]


def test_the_terminal_and_the_page_show_it_all(report):
    for text in (printed(report), analysis_html.render(report, "model.py")):
        for words in ("Guard checks", "then a graph break", "expected 2, actual 3", "it has a graph break"):
            assert words in text
