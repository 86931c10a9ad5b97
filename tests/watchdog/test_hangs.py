import ctypes
import os
import re
import signal
import time

import pytest
import torch
import torch.distributed as dist

import hpu_tp
from hpu_tp import bridge
from hpu_tp.settings import Settings
from hpu_tp.watchdog.journal import KEPT_ENTRIES
from tests.checks.rank_work import Reduce, burn
from tests.watchdog.supervised import supervised


def layers(device, fault, culprit, group=None):
    rank, size = dist.get_rank(), dist.get_world_size(group)
    for layer in range(3):
        now = fault if (rank, layer) == (culprit, 1) else None
        hidden = torch.full((9 if now == "shape" else 6,), rank + 1.0, device=device)
        part, whole = torch.ones(2, device=device), torch.empty(2 * size, device=device)
        if now in ("killed", "stopped"):
            os.kill(os.getpid(), signal.SIGKILL if now == "killed" else signal.SIGSTOP)
        if now == "order":
            dist.all_gather_single(whole, part, group=group)
        if now != "skip":
            dist.all_reduce(hidden, group=group)
        if now != "order":
            dist.all_gather_single(whole, part, group=group)
        whole.cpu(), hidden.cpu()


@pytest.mark.parametrize(("nproc", "culprit"), [(2, 1), (4, 0), (8, 5)])
@pytest.mark.parametrize("fault", ["skip", "shape", "order", "killed", "stopped"])
@pytest.mark.parametrize("backend", ["gloo", "hccl"])
def test_names_the_rank_that_fell_out_of_step(backend, fault, nproc, culprit):
    ending = supervised(layers, nproc, fault, culprit, backend=backend, timeout=0.6)
    is_disagreement = fault in ("skip", "shape", "order")
    tie = nproc == 2 and is_disagreement
    assert ending.verdict == ("the ranks disagree" if tie else f"rank {culprit} fell out of step"), ending.diagnosis
    if is_disagreement:
        others = ", ".join(str(rank) for rank in range(nproc) if rank != culprit)
        wrong = "all_reduce float32[9]" if fault == "shape" else "all_gather float32[2]"
        assert "disagree on collective 3 " in ending.diagnosis
        assert f" {others}: all_reduce float32[6] at {__file__}:" in ending.diagnosis
        assert f"  rank {culprit}: {wrong} at {__file__}:" in ending.diagnosis
    if fault == "killed":
        assert f"rank {culprit} was killed by SIGKILL" in ending.diagnosis
    if fault == "stopped":
        assert ending.hung
        assert "in layers: os.kill(" in ending.section(culprit)
        assert all("in layers: " in ending.section(rank) for rank in range(nproc))
    assert all("#2: all_gather float32[2]" in ending.section(rank) for rank in range(nproc))


def layers_in_pairs(device, fault):
    pair, _ = dist.new_subgroups(2)
    if fault == "crossed":
        if dist.get_rank() != 2:
            dist.all_reduce(torch.ones(3), group=pair)
    else:
        layers(device, fault, 2, pair)
    dist.all_reduce(torch.ones(5))


@pytest.mark.parametrize("fault", ["skip", "shape", "crossed"])
def test_the_other_subgroup_breaks_the_tie_in_a_pair(fault):
    ending = supervised(layers_in_pairs, 4, fault)
    assert ending.verdict == "rank 2 fell out of step", ending.diagnosis
    assert "(ranks 2, 3)" in ending.diagnosis


def skip_among_equals(device, then):
    """Like a lazy host, this runs far ahead of its collectives, and long enough for the journal to wrap."""
    works = [dist.all_reduce(torch.ones(4), async_op=True) for _ in range(KEPT_ENTRIES)]
    if dist.get_rank() != 1:
        works.append(dist.all_reduce(torch.ones(4), async_op=True))
    works += [dist.all_reduce(torch.ones(4), async_op=True) for _ in range(300)]
    for work in works:
        work.wait()
    if then == "sleep":
        time.sleep(600)


@pytest.mark.parametrize("then", ["sleep", "exit"])
def test_finds_a_skip_long_before_the_hang(then):
    ending = supervised(skip_among_equals, 3, then, timeout=3 if then == "exit" else 1)
    assert ending.verdict == "rank 1 fell out of step", ending.diagnosis
    assert f"first differ at collective {KEPT_ENTRIES + 1}:" in ending.diagnosis
    assert ending.hung == (then == "sleep")


def never_launched(device, hazard):
    out, x = torch.empty(6, device=device), torch.ones(2, device=device)
    dist.all_reduce(x)
    work = dist.all_gather_single(out, x, async_op=True)
    if dist.get_rank() != 1:
        out.cpu()
    elif hazard == "dropped":
        del out, work
        bridge.mark_step()
        time.sleep(600)
    dist.barrier()


@pytest.mark.parametrize(("hazard", "why"), [("dropped", "released its result"), ("unflushed", "reached no break")])
def test_a_lazy_collective_that_was_issued_but_never_launched(hazard, why):
    ending = supervised(never_launched, 3, hazard, backend="hccl")
    assert ending.verdict == "rank 1 fell out of step", ending.diagnosis
    assert re.search(f"Collective 2 .* never launched:\n  rank 1: all_gather .*; {why}", ending.diagnosis)


def replays(device, seconds, skipper):
    model = bridge.wrap_in_hpu_graph(Reduce())
    for step in range(20):
        if (dist.get_rank(), step) != (skipper, 10):
            model(torch.ones(4, device=device)).cpu()
        time.sleep(seconds / 20)
    dist.barrier()


def test_a_long_run_of_replays_is_progress():
    assert supervised(replays, 2, 2.5, None, backend="hccl") == (False, "")


def test_names_the_rank_that_skipped_a_replay():
    ending = supervised(replays, 3, 0, 2, backend="hccl")
    assert ending.verdict == "rank 2 fell out of step", ending.diagnosis
    assert "ranks 0, 1: graph replay at" in ending.diagnosis


def slow(device):
    lagging = dist.get_rank() == 1
    time.sleep(2 * lagging)  # Start-up.
    for _ in range(4):
        dist.all_reduce(torch.ones(2))
        time.sleep(0.4 * lagging)
    burn(2 * lagging)  # A compilation.
    dist.all_reduce(torch.ones(2))


def test_a_slow_start_a_slow_rank_and_a_compiling_rank_raise_no_alarm():
    assert supervised(slow, 3) == (False, "")


def stuck_in_native_code(device):
    dist.all_reduce(torch.ones(2))
    mutex = ctypes.create_string_buffer(128)
    for _ in range(2):
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)  # PyDLL keeps the GIL, and no signal ends this wait.


def test_shows_the_stacks_of_ranks_that_agree_and_hold_the_gil():
    ending = supervised(stuck_in_native_code, 2, timeout=0.5)
    assert (ending.hung, ending.verdict) == (True, "no rank is out of step")
    for rank in range(2):
        assert "holding the GIL" in ending.section(rank)
        assert "in stuck_in_native_code: ctypes.PyDLL(None)" in ending.section(rank)


def fails(device, how):
    dist.all_reduce(torch.ones(2))
    if dist.get_rank() == 2:
        raise SystemExit(3) if how == "exit" else MemoryError("no room for the workspace")
    dist.all_reduce(torch.ones(2))


@pytest.mark.parametrize(("how", "end"), [("raise", "raised MemoryError: no room"), ("exit", "exited with status 3")])
def test_names_the_rank_that_failed_first_and_not_those_that_lost_it(how, end):
    ending = supervised(fails, 3, how, timeout=30)
    assert ending.verdict == "rank 2 failed", ending.diagnosis
    assert ending.diagnosis.splitlines()[1].startswith(f"rank 2 {end}")


def dicts(device, route, fault, steps=3):
    comm = hpu_tp.Communicator(settings=Settings(broadcast=route))
    for step in range(steps):
        now = fault if (comm.rank, step) == (1, 2) else None
        if now == "raise":
            raise MemoryError("no room for the workspace")
        if now != "skip":
            assert comm.broadcast_dict(None if comm.rank else {"step": step}) == {"step": step}
        time.sleep(0.1)
    comm.all_reduce(torch.ones(2, device=device)).cpu()


def dicts_after_start_up(device):
    dist.barrier()
    for route in ("gloo", "queue"):
        dicts(device, route, None, steps=20)


def test_a_long_run_of_dicts_is_progress():
    assert supervised(dicts_after_start_up, 2) == (False, "")


@pytest.mark.parametrize(("backend", "route"), [("gloo", "gloo"), ("hccl", "gloo"), ("hccl", "device")])
def test_names_the_rank_that_skipped_a_dict(backend, route):
    ending = supervised(dicts, 3, route, "skip", backend=backend)
    assert ending.verdict == "rank 1 fell out of step", ending.diagnosis
    assert f"  ranks 0, 2: broadcast_dict at {__file__}:" in ending.diagnosis


def test_does_not_blame_a_rank_that_lost_its_peer_in_a_dict():
    ending = supervised(dicts, 2, "gloo", "raise", timeout=30)
    assert ending.verdict == "rank 1 failed", ending.diagnosis
    assert "raised HpuTpError: broadcast_dict" in ending.section(0)
