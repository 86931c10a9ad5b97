"""HPU_TP_WATCHDOG in a server: what it starts, and what it costs the ranks."""

import os
import socket
import sys
import threading
import weakref
from subprocess import PIPE

import psutil
import pytest
import torch
import torch.distributed as dist

import hpu_tp
from hpu_tp import bridge
from hpu_tp.settings import Settings
from hpu_tp.watchdog import watch as watchdog
from hpu_tp.watchdog.journal import read_pulses
from tests.checks.rank_work import Reduce
from tests.checks.waiting import is_gone, wait_for
from tests.ranks import run_on_ranks


def serve(log, hosts, awaited):
    """Hangs in a watched server until the log has the awaited phrases. Returns the watchdog's process and folder."""
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    dist.barrier()
    socket.gethostname = lambda: f"host-{dist.get_rank() % hosts}"
    hpu_tp.Communicator()
    hpu_tp.Communicator()
    threading.Thread(target=sync_between_crossed_collectives, daemon=True).start()
    wait_for(lambda: all(phrase in log.read_text() for phrase in awaited))
    folder = watchdog._watched.folder
    wait_for(lambda: (folder / "supervisor.pid").exists() and (folder / "supervisor.pid").read_text())
    assert not psutil.Process().children()  # It would die with the rank's tree.
    return int((folder / "supervisor.pid").read_text()), folder


def sync_between_crossed_collectives():
    """HabanaAI/vllm-fork PR 1429: rank 0 waits for the device between two collectives that the others swap."""
    first, second = dist.new_group(), dist.new_group()
    a, b = torch.ones(3, device="hpu"), torch.ones(5, device="hpu")
    if dist.get_rank() == 0:
        dist.all_reduce(a, group=first)
        bridge.synchronize()
        dist.all_reduce(b, group=second)
    else:
        dist.all_reduce(b, group=second)
        dist.all_reduce(a, group=first)
    a.cpu(), b.cpu()


DUMP = (
    "hpu_tp watchdog: no progress for ",
    " s: rank 0 fell out of step\n",
    "rank 0: all_reduce float32[3] at",
    "ranks 1, 2: all_reduce float32[5] at",
    "in sync_between_crossed_collectives: dist.all_reduce(a, group=first)",
)


@pytest.mark.parametrize(("hosts", "awaited"), [(1, DUMP), (2, ())])
def test_one_supervisor_for_each_host_dumps_a_hang_and_leaves_nothing_behind(tmp_path, hosts, awaited):
    results = run_on_ranks(serve, 3, tmp_path / "log", hosts, awaited, env={"HPU_TP_WATCHDOG": "0.6"})
    supervisors, folders = map(set, zip(*results, strict=True))
    assert len(supervisors) == len(folders) == hosts
    wait_for(lambda: all(map(is_gone, supervisors)))
    assert not any(folder.exists() for folder in folders)


@pytest.mark.parametrize("moment", ["start", "_offer_stacks"], ids=["while it serves", "before its supervisor runs"])
def test_killing_a_watched_server_and_all_its_children_leaves_no_folder(tmp_path, moment):
    program = (
        "import sys, torch.distributed as dist; from hpu_tp.watchdog import watch\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        f"original = watch.{moment}\n"
        f"watch.{moment} = lambda *args: (original(*args), print(flush=True), sys.stdin.read())\n"
        "watch.start(1)"
    )
    env = os.environ | {"TMPDIR": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"}
    with psutil.Popen([sys.executable, "-c", program], env=env, stdin=PIPE, stdout=PIPE) as server:
        server.stdout.readline()
        (folder,) = tmp_path.glob("hpu-tp-*")
        for process in [*server.children(recursive=True), server]:
            process.kill()
    wait_for(lambda: not folder.exists())


def steps_that_show_no_progress():
    watchdog.start(600)
    model, x = bridge.wrap_in_hpu_graph(Reduce()), torch.ones(4, device="hpu")
    queue = hpu_tp.Communicator(settings=Settings(broadcast="queue"))
    steps = {"replay": lambda: model(x).cpu(), "dict": lambda: queue.broadcast_dict({}), "nothing": lambda: None}
    silent = []
    for name, step in steps.items():
        step()
        before = read_pulses(watchdog._watched.folder)[queue.rank]
        step()
        silent += [name] * (read_pulses(watchdog._watched.folder)[queue.rank] == before)
    return silent


def test_replays_and_dicts_are_progress():
    assert run_on_ranks(steps_that_show_no_progress, 2) == [["nothing"]] * 2


class Summing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.comm = hpu_tp.Communicator()

    def forward(self, x):
        return self.comm.all_reduce(x * 2)


def hooks_after_each_capture():
    broadcast_dict = hpu_tp.Communicator.broadcast_dict
    model, found = bridge.wrap_in_hpu_graph(hpu_tp.optimize(Summing())), set()
    for size in range(1, 5):
        model(torch.ones(size, device="hpu")).cpu()
        work = dist.all_reduce(torch.ones(2, device="hpu"), async_op=True)
        work.wait()
        found.add((type(work).wait, type(dist.group.WORLD).allreduce))
    return len(found), hpu_tp.Communicator.broadcast_dict is broadcast_dict


def test_captures_add_no_wrapper():
    env = {"HPU_TP_MODE": "auto", "HPU_TP_WATCHDOG": "600"}
    assert run_on_ranks(hooks_after_each_capture, 2, env=env) == [(1, True)] * 2


def launches_with_and_without():
    def count():
        before = bridge.launches()
        x = torch.arange(4.0, device="hpu") + dist.get_rank()
        dist.all_reduce(x)
        out = torch.empty(8, device="hpu")
        work = dist.all_gather_single(out, x * 2, async_op=True)
        work.wait()
        dist.all_reduce(unused := x + 1, async_op=True)
        reference = weakref.ref(unused)
        del unused
        return reference() is None, out.cpu().tolist(), bridge.launches() - before

    without = count()
    watchdog.start(600)
    return without, count()


def test_adds_no_launch_and_holds_no_tensor():
    for without, watched in run_on_ranks(launches_with_and_without, 2, env={"PT_HPU_ENABLE_CACHE_METRICS": "1"}):
        assert watched == without == (True, [2.0, 6.0, 10.0, 14.0] * 2, 2)
