"""HPU_TP_TRACE, for programs that never import hpu_tp."""

import multiprocessing
import os
import subprocess
import sys

import torch

from hpu_tp import bridge, emulator
from hpu_tp.analysis import events as ev
from hpu_tp.analysis import trace_file
from hpu_tp.analysis.explain import explain
from hpu_tp.tracing.program import record_program
from tests.ranks import run_on_ranks

WORKER = """\
import sys
if sys.argv[1] == "torch first":
    import torch
from habana_frameworks.torch.core import mark_step
import os, torch, torch.distributed as dist
x = torch.ones(3).to("hpu") * 2
mark_step()
dist.init_process_group("hccl", "file://" + sys.argv[2], rank=int(os.environ["RANK"]), world_size=2)
y = x + 1
mark_step()
dist.all_reduce(y)
dist.destroy_process_group()
sys.exit(0)
"""


def test_workers_that_another_program_starts_are_traced_whichever_they_import_first(tmp_path):
    script, folder = tmp_path / "worker.py", tmp_path / "new folder" / "traces"
    script.write_text(WORKER)
    env = emulator.environment({**os.environ, "HPU_TP_TRACE": str(folder), "GLOO_SOCKET_IFNAME": "lo"})
    workers = [
        subprocess.Popen([sys.executable, script, order, tmp_path / "store"], env={**env, "RANK": str(rank)})
        for rank, order in enumerate(["torch first", "bridge first"])
    ]
    try:
        assert [worker.wait(200) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    assert sorted(file.name for file in folder.iterdir()) == ["rank-0.jsonl", "rank-1.jsonl"]
    for trace in trace_file.load_traces(folder):
        report = explain([trace], 2**20).report
        assert [(site.file, site.line, site.verdict) for site in report.sites] == [
            (str(script), 7, "keep"),
            (str(script), 10, "drop"),
        ]
        assert (report.launches.now, report.unfinished_ranks) == (3, [])


def some_marks(count):
    x = torch.ones(2).to("hpu")
    for _ in range(count):
        x = x + 1
        bridge.mark_step()
    return x.cpu().tolist()


def marks_in(trace):
    return sum(type(event) is ev.Mark for event in trace.events)


def fork_before_and_after_using_the_device(folder):
    def in_a_child(count):
        child = multiprocessing.get_context("fork").Process(target=some_marks, args=(count,))
        child.start()
        child.join(60)
        return child.exitcode

    torch.distributed.destroy_process_group()
    record_program(folder)
    torch.nn.ReLU()(torch.ones(1))
    files_without_device_work = list(folder.iterdir())
    statuses = [in_a_child(2)]
    some_marks(3)
    return files_without_device_work, [*statuses, in_a_child(5)]


def test_a_forked_worker_has_its_own_file_and_never_spoils_its_parents(tmp_path):
    assert run_on_ranks(fork_before_and_after_using_the_device, 1, tmp_path) == [([], [0, 0])]
    assert sorted(marks_in(*trace_file.load_traces(file)) for file in tmp_path.iterdir()) == [2, 3]


def run_past_the_limit(folder):
    trace_file.MAX_EVENTS = 50
    record_program(folder)
    return some_marks(100)


def test_the_program_outlives_a_trace_that_is_full(tmp_path):
    assert run_on_ranks(run_past_the_limit, 1, tmp_path) == [[101, 101]]
    assert len(trace_file.load_traces(tmp_path)[0].events) == 50
