"""When real ranks count as hung. They stand still while the test moves the supervisor's clock."""

import os
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import hpu_tp
from hpu_tp.watchdog import supervisor
from hpu_tp.watchdog.journal import Journal
from hpu_tp.watchdog.ranks import cpu_seconds
from tests.watchdog.supervised import SECONDS, Watched, rest, watched


def use_cpu(monkeypatch, ranks, share):
    monkeypatch.setattr(supervisor, "cpu_seconds", lambda _: share * ranks.now)


class Unfinished:
    item = staticmethod(time.sleep)


def stand(device, state):
    follows = dist.get_rank() == 1
    if state == "starting":
        rest()
    comm = hpu_tp.Communicator()
    dist.all_reduce(torch.ones(2))
    if state == "one is behind" and follows:
        dist.all_reduce(torch.ones(2))
    elif state == "they disagree":
        (dist.barrier if follows else lambda: dist.all_reduce(torch.ones(2)))()
    elif state == "reading a value":  # As on a Gaudi: every wait has returned, and the device never finishes.
        Unfinished.item(600)
    elif state == "another thread reads a value":
        threading.Thread(target=lambda: Unfinished.item(600), daemon=True).start()
    elif state == "parked in a broadcast" and follows:
        dist.broadcast(torch.ones(2), src=0)
    elif state == "parked for a dict" and follows:
        comm.broadcast_dict()
    rest()


RESTS, WAITS = "in rest: time.sleep", "(in wait())"


@pytest.mark.parametrize(
    ("state", "signs", "launched", "launched_and_busy", "serving"),
    [
        ("starting", [RESTS, RESTS], 3, None, None),
        ("idle", [RESTS, RESTS], 1, 10, None),
        ("one is behind", [RESTS, WAITS], 1, 10, 1),
        ("they disagree", [WAITS, WAITS], 1, 1, 1),
        ("reading a value", ["Unfinished.item(600)"] * 2, 1, 10, 1),
        ("another thread reads a value", [RESTS, "another thread waits for the device"] * 2, 1, 10, 1),
        ("parked in a broadcast", [RESTS, WAITS], 1, 10, None),
        ("parked for a dict", [RESTS, "(in the call)"], 1, 10, None),
    ],
)
def test_the_time_allowed(monkeypatch, state, signs, launched, launched_and_busy, serving):
    """None is more than 15 timeouts."""
    with watched(stand, 2, state) as ranks:
        ranks.comes_to(*signs, "in stand: ", "in stand: ")
        use_cpu(monkeypatch, ranks, 0)
        assert (ranks.timeouts_until_hung(), ranks.timeouts_until_hung(allow_idle=True)) == (launched, serving)
        use_cpu(monkeypatch, ranks, 1)
        assert ranks.timeouts_until_hung() == launched_and_busy


@pytest.mark.parametrize(("state", "sign"), [("parked in a broadcast", WAITS), ("parked for a dict", "(in the call)")])
def test_a_leader_on_another_host_may_be_idle(state, sign):
    with watched(stand, 2, state) as ranks:
        ranks.comes_to(RESTS, sign)
        (ranks.folder / "0.journal").unlink()
        assert ranks.timeouts_until_hung(allow_idle=True) is None


def test_a_hang_is_dumped_once_and_the_dumps_end_with_the_ranks():
    with watched(stand, 2, "one is behind") as ranks:
        ranks.comes_to(RESTS, WAITS)

        def pause():
            ranks.now += SECONDS / 2
            for process in ranks.processes if ranks.now > 10 * SECONDS else ():
                process.kill()
                process.join(60)

        (text,) = ranks.supervisor(allow_idle=True).hangs(pause)
    assert text.startswith(f"no progress for {SECONDS} s: rank 0 fell out of step\n")


def test_progress_on_any_rank_starts_the_clock_again(tmp_path):
    journals, ranks = [Journal(tmp_path, rank) for rank in range(2)], Watched([], tmp_path)
    watcher = ranks.supervisor()
    for journal in journals:
        watcher.quiet_seconds()
        ranks.now += 40
        assert watcher.quiet_seconds() == 40
        journal.beat()
        assert watcher.quiet_seconds() == 0


def test_a_compiler_in_a_child_process_counts_as_cpu_use():
    spin = "import sys, time\nwhile time.process_time() < 0.2: pass\nprint(flush=True); sys.stdin.read()"
    before = cpu_seconds(psutil.Process()) - sum(os.times()[:2])
    with subprocess.Popen([sys.executable, "-c", spin], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        assert cpu_seconds(psutil.Process()) - sum(os.times()[:2]) - before > 0.1
