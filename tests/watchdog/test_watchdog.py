import ctypes
import functools
import os
import socket
import threading
import time
import weakref

import psutil
import torch
import torch.distributed as dist

import hpu_tp
from hpu_tp import bridge
from hpu_tp.watchdog import watch as watchdog
from tests.checks.rank_work import Reduce, burn
from tests.checks.waiting import is_gone, wait_for
from tests.ranks import run_on_ranks


def serve(log, scenario, hosts):
    """Runs `scenario` in a watched server until it ends or a dump appears. Returns the watchdog's process ids."""
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    dist.barrier()
    socket.gethostname = lambda: f"host-{dist.get_rank() % hosts}"
    hpu_tp.Communicator()
    hpu_tp.Communicator()
    worker = threading.Thread(target=scenario, daemon=True)
    worker.start()
    while worker.is_alive() and "stack, innermost last" not in log.read_text():
        worker.join(0.2)
    return [child.pid for child in psutil.Process().children()]


def dump_of(scenario, tmp_path, nproc=2, emulate=False, hosts=1):
    log = tmp_path / "log"
    children = run_on_ranks(serve, nproc, log, scenario, hosts, emulate=emulate, env={"HPU_TP_WATCHDOG": "0.6"})
    supervisors = [pid for pids in children for pid in pids]
    assert len(supervisors) == hosts
    wait_for(lambda: all(map(is_gone, supervisors)))
    return log.read_text()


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


def test_a_hang_in_a_server_is_dumped_once(tmp_path):
    dump = dump_of(sync_between_crossed_collectives, tmp_path, 3, emulate=True)
    assert dump.count("hpu_tp watchdog: no progress for ") == 1
    assert " s: rank 0 fell out of step\n" in dump
    assert "rank 0: all_reduce float32[3] at" in dump
    assert "ranks 1, 2: all_reduce float32[5] at" in dump
    assert dump.count("in sync_between_crossed_collectives: ") == 3


def warm_up_with_a_slow_compiler():
    """HabanaAI/vllm-fork PR 1527: ranks drift apart in warm-up, and meet at a barrier after each bucket."""
    for bucket in (2, 4):
        model = bridge.wrap_in_hpu_graph(Reduce())
        burn(2.5 * (dist.get_rank() == 3 and bucket == 4))
        model(torch.ones(bucket, device="hpu"))
        bridge.synchronize()
        dist.barrier()


def test_quiet_while_a_rank_compiles(tmp_path):
    assert "watchdog" not in dump_of(warm_up_with_a_slow_compiler, tmp_path, 4, emulate=True)


def idle_then_parked_in_a_broadcast():
    time.sleep(1.5)
    dist.all_reduce(torch.ones(2))
    time.sleep(1.5)
    dist.all_reduce(torch.ones(2))
    time.sleep(1.5 * (dist.get_rank() == 0))
    dist.broadcast(torch.ones(2), src=0)
    comm = hpu_tp.Communicator()
    time.sleep(1.5 * (comm.rank == 0))
    comm.broadcast_dict({})


def test_quiet_while_idle(tmp_path):
    assert "watchdog" not in dump_of(idle_then_parked_in_a_broadcast, tmp_path)


def parked_for_a_leader_elsewhere():
    comm = hpu_tp.Communicator()
    comm.broadcast_dict({})
    for broadcast in (lambda: comm.broadcast_dict({}), lambda: dist.broadcast(torch.ones(2), src=0)):
        time.sleep(2 * (comm.rank == 0))
        broadcast()


def test_quiet_while_the_leader_idles_on_another_host(tmp_path):
    assert "watchdog" not in dump_of(parked_for_a_leader_elsewhere, tmp_path, hosts=2)


class Unfinished:
    item = staticmethod(time.sleep)


def stuck_reading_a_value():
    """As on a Gaudi: every rank has issued and waited for every collective, and the device never finishes."""
    dist.all_reduce(torch.ones(2))
    Unfinished.item(600)


def test_a_hang_after_all_waits_returned_is_not_idleness(tmp_path):
    dump = dump_of(stuck_reading_a_value, tmp_path)
    assert " s: no rank is out of step\n" in dump
    assert dump.count("in stuck_reading_a_value: Unfinished.item(600)") == 2


def hold_the_gil(log):
    dist.all_reduce(torch.ones(2))
    until_dumped = f"for second in $(seq 60); do grep -q innermost {log} && break; sleep 1; done"
    ctypes.PyDLL(None).system(until_dumped.encode())


def test_ranks_that_hold_the_gil_are_dumped_too(tmp_path):
    dump = dump_of(functools.partial(hold_the_gil, tmp_path / "log"), tmp_path)
    assert dump.count("holding the GIL") == dump.count("in hold_the_gil: ctypes.PyDLL(None).system(") == 2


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
    watchdog.start(60)
    return without, count()


def test_adds_no_launch_and_holds_no_tensor():
    for without, watched in run_on_ranks(launches_with_and_without, 2, env={"PT_HPU_ENABLE_CACHE_METRICS": "1"}):
        assert watched == without == (True, [2.0, 6.0, 10.0, 14.0] * 2, 2)
