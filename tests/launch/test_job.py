import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pytest
from msgspec import Struct

from hpu_tp.errors import HpuTpError
from hpu_tp.launch.job import Job
from hpu_tp.launch.ranks import Deadline
from tests.checks.waiting import wait_for
from tests.commands import ROOT


class Counting(Struct):
    until: int
    then: str = "finish"


class Counted(Struct):
    number: int
    payload: bytes


def count(request: Counting) -> Iterator[Counted]:
    rank = int(os.environ["RANK"])
    for number in range(request.until):
        yield Counted(number, bytes([rank, 255]))
    if request.then == "raise" and rank:
        raise OSError("disk full")
    if request.then == "wait":
        time.sleep(600)


@pytest.fixture(autouse=True)
def in_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)


def test_every_report_arrives_in_its_ranks_order():
    heard = {0: [], 1: []}
    last = Job(count, Counting(12), nproc=2, emulate=False).finish(lambda rank, report: heard[rank].append(report))
    assert heard == {rank: [Counted(number, bytes([rank, 255])) for number in range(12)] for rank in (0, 1)}
    assert last == [heard[0][-1], heard[1][-1]]


def test_a_rank_that_dies_is_named_and_its_earlier_reports_arrive():
    heard = []
    with pytest.raises(HpuTpError, match="OSError: disk full"):
        Job(count, Counting(2, "raise"), nproc=2, emulate=False).finish(lambda rank, _: heard.append(rank))
    assert heard.count(1) == 2


def test_ranks_count_as_hung_when_the_deadline_passes():
    deadline = Deadline()
    outcome = Job(count, Counting(1, "wait"), nproc=1, emulate=False).run(lambda *_: deadline.restart(0.5), deadline)
    assert (outcome.statuses, outcome.hung, outcome.diagnosis) == ((None,), True, "no answer within 0.5 s")


def torchruns_variables(_: None) -> Iterator[list[str | None]]:
    yield [os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT")]


def test_a_process_that_starts_its_own_ranks_gets_only_the_users_variables(monkeypatch):
    monkeypatch.setenv("RANK", "5")
    assert Job(torchruns_variables, None, nproc=1, emulate=False, own_ranks=True).finish() == [["5", None, None]]


def leave_a_folder(_: None) -> Iterator[str]:
    yield tempfile.mkdtemp()


def test_the_ranks_temporary_files_go_with_the_job():
    [folder] = Job(leave_a_folder, None, nproc=1, emulate=False).finish()
    assert not Path(folder).exists()


def test_an_error_in_the_callback_ends_the_ranks():
    with pytest.raises(ZeroDivisionError):
        Job(count, Counting(1, "wait"), nproc=1, emulate=False).run(lambda _, report: 1 / report.number)


@pytest.mark.parametrize("ranks_running", [False, True])
def test_a_killed_command_leaves_no_folder(tmp_path, ranks_running):
    program = f"""
import time
from hpu_tp.launch.job import Job
from hpu_tp.launch.scratch import scratch_folder
from tests.launch.test_job import Counting, count

with scratch_folder("outer") as folder:
    (folder / "model").write_text("weights")
    if {ranks_running}:
        Job(count, Counting(1, "wait"), nproc=2, emulate=False).run(lambda *_: print(flush=True))
    print(flush=True)
    time.sleep(600)
"""
    (scratch := tmp_path / "a b'$c").mkdir()
    env = {**os.environ, "TMPDIR": str(scratch)}
    with subprocess.Popen(
        [sys.executable, "-c", program], env=env, stdout=subprocess.PIPE, start_new_session=True
    ) as p:
        p.stdout.readline()
        folders = len(list(scratch.iterdir()))
        os.killpg(p.pid, signal.SIGKILL)
    assert folders == (3 if ranks_running else 1)
    wait_for(lambda: not list(scratch.iterdir()))
