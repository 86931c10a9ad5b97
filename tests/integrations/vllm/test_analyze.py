"""`analyze` on whole engines that warm up, held against what the emulator and torch's profiler count."""

import collections
import functools

import pytest

from hpu_tp.analysis.explain import explain
from hpu_tp.analysis.trace_file import load_traces
from hpu_tp.checks.analyze import failures
from hpu_tp.tracing.program import record_program

ONE_BUCKET = {"max_num_seqs": 1, "max_model_len": 128, "max_num_batched_tokens": 128}


def count_each_step(worker):
    import torch

    from hpu_tp.emulator import COUNTS

    execute, running, worker.counted = worker.execute_model, [], []

    def execute_counted(batch):
        if running:
            profile, before = running.pop()
            names = [
                event.name().partition(":")[0]
                for event in (profile and torch.autograd._disable_profiler().events()) or ()
            ]
            worker.counted.append(dict(COUNTS - before + collections.Counter(names)))
        profile = torch.autograd.profiler.profile() if len(worker.counted) == 10 else None
        running.append((profile and profile.__enter__(), COUNTS.copy()))
        return execute(batch)

    worker.execute_model = execute_counted


@pytest.fixture
def served(own_engine, tmp_path):
    def report_and_counts(**fields):
        record = functools.partial(record_program, tmp_path)
        engine = own_engine(record, env={"VLLM_SKIP_WARMUP": "false"}, options=ONE_BUCKET, **fields)
        warm = explain(load_traces(tmp_path), 2**20).report
        engine.on_workers(count_each_step)
        assert engine.generate([[5, 9, 2, 7]], new_tokens=14).error < 1e-3
        counts = engine.on_workers(lambda worker: worker.counted[10])[0]
        return warm, explain(load_traces(tmp_path), 2**20).report, collections.Counter(counts)

    return report_and_counts


def decode_step(report):
    [kind] = [kind for kind in report.kinds if kind.is_headline]
    assert (kind.name, report.kinds[0].name, report.kinds[1].name) == ("decode", "start-up and warm-up", "prefill")
    assert (report.ranks, report.findings, report.gaps) == (2, [], [])
    return kind.per_step


def test_a_lazy_decode_step_counts_what_the_emulator_does(served):
    warm, report, counts = served(mode="off")
    step = decode_step(report)
    for name in ("launches", "collectives", "replays", "blocking_uploads"):
        assert getattr(step, name) == counts[name], name
    assert failures(report, counts["launches"]) == []
    assert "exceed" in failures(report, counts["launches"] - 1)[0]
    assert "no step ran after warm-up" in failures(warm, 1000)[0]


def test_a_compiled_decode_step_counts_what_torch_does(served):
    _, report, counts = served(mode="auto", lazy=False)
    step = decode_step(report)
    assert step.regions - step.replayed_regions == counts["Torch-Compiled Region"] > 0
    assert (step.guard_checks, step.collectives) == (counts["TorchDynamo Cache Lookup"], counts["collectives"])
    assert step.blocking_uploads == counts["blocking_uploads"]
    replayed = [layer for verdict in report.compiled.replay if verdict.replayed for layer in verdict.layers]
    assert step.replayed_regions == len(replayed) > 0
