"""What the dump says of real ranks. Each test waits for the ranks to reach the state that it is about."""

import ctypes
import os
import re
import signal

import pytest
import torch
import torch.distributed as dist

import hpu_tp
from hpu_tp import bridge
from hpu_tp.settings import Settings
from hpu_tp.watchdog import ranks as rank_processes
from hpu_tp.watchdog import supervisor
from hpu_tp.watchdog.journal import KEPT_ENTRIES
from tests.checks.rank_work import Reduce
from tests.watchdog.supervised import meet, rest, watched


def layers(device, fault, culprit, group=None):
    rank, size = dist.get_rank(), dist.get_world_size(group)
    for layer in range(3):
        now = fault if (rank, layer) == (culprit, 1) else None
        hidden = torch.full((9 if now == "shape" else 6,), rank + 1.0, device=device)
        part, whole = torch.ones(2, device=device), torch.empty(2 * size, device=device)
        if layer == 1:
            meet()  # Or a rank's death could break the collective before, in which others may still be.
        if now in ("killed", "stopped"):
            os.kill(os.getpid(), signal.SIGKILL if now == "killed" else signal.SIGSTOP)
        if now == "order":
            dist.all_gather_single(whole, part, group=group)
        if now != "skip":
            dist.all_reduce(hidden, group=group)
        if now != "order":
            dist.all_gather_single(whole, part, group=group)
        whole.cpu(), hidden.cpu()


@pytest.mark.parametrize("fault", ["skip", "shape", "order"])
@pytest.mark.parametrize(("backend", "nproc", "culprit"), [("gloo", 2, 1), ("gloo", 8, 5), ("hccl", 4, 0)])
def test_names_the_rank_that_disagrees(backend, fault, nproc, culprit):
    others = ", ".join(str(rank) for rank in range(nproc) if rank != culprit)
    wrong = "all_reduce float32[9]" if fault == "shape" else "all_gather float32[2]"
    with watched(layers, nproc, fault, culprit, backend=backend) as ranks:
        ranks.comes_to(
            "now: the ranks disagree\n" if nproc == 2 else f"now: rank {culprit} fell out of step\n",
            "disagree on collective 3 ",
            f" {others}: all_reduce float32[6] at {__file__}:",
            f"  rank {culprit}: {wrong} at {__file__}:",
            *["#2: all_gather float32[2]"] * nproc,
        )


@pytest.mark.parametrize("backend", ["gloo", "hccl"])
def test_names_the_rank_that_was_killed_and_not_those_that_lost_it(backend):
    with watched(layers, 3, "killed", 1, backend=backend) as ranks:
        ranks.comes_to("now: rank 1 fell out of step\nrank 1 was killed by SIGKILL", "rank 0 raised", "rank 2 raised")


@pytest.mark.parametrize("backend", ["gloo", "hccl"])
def test_only_a_launcher_wakes_a_stopped_rank_for_its_stack(backend):
    with watched(layers, 3, "stopped", 1, backend=backend) as ranks:
        phrases = ("now: rank 1 fell out of step\nrank 1 is stopped", *["#3: all_reduce"] * 2)
        assert "os.kill(" not in ranks.comes_to(*phrases, as_launcher=False)
        assert ranks.timeouts_until_hung(allow_idle=True) == 1
        ranks.comes_to(*phrases, "in layers: os.kill(", *["in layers: "] * 3)


def stops_and_then_works(device):
    dist.all_reduce(torch.ones(2))
    os.kill(os.getpid(), signal.SIGSTOP)
    sum(number for number in range(3_000_000))  # The thread that answers requests gets its turn in here.
    rest()


def test_a_stopped_rank_is_shown_where_it_stopped_though_a_request_was_open():
    with watched(stops_and_then_works, 1) as ranks:
        ranks.comes_to("rank 0 is stopped", as_launcher=False)
        with (ranks.folder / "0.ask").open("wb") as requests:
            requests.write(b"?")
        [rank] = ranks.supervisor().examine({0: None})
    assert rank.stack[-1].source == "os.kill(os.getpid(), signal.SIGSTOP)"


def goes_on_when_told(device, fifo):
    dist.all_reduce(torch.ones(2))
    fifo.read_text()
    dist.all_reduce(torch.ones(2))
    fifo.write_text("done")
    rest()


def test_a_journal_is_never_older_than_the_stack_beside_it(monkeypatch, tmp_path):
    fifo = tmp_path / "fifo"
    os.mkfifo(fifo)

    def ask_late(*args):
        fifo.write_text("go on")
        fifo.read_text()
        rank_processes.ask_for_stacks(*args)

    with watched(goes_on_when_told, 1, fifo) as ranks:
        ranks.comes_to("in goes_on_when_told: fifo.read_text()")
        monkeypatch.setattr(supervisor, "ask_for_stacks", ask_late)
        [rank] = ranks.supervisor().examine()
    assert [entry.number for entry in rank.record.entries] == [1, 2]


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
    grounds = "wait for each other in different groups" if fault == "crossed" else "disagree on collective 3"
    with watched(layers_in_pairs, 4, fault) as ranks:
        ranks.comes_to("now: rank 2 fell out of step", grounds, "(ranks 2, 3)", *["all_reduce float32[5]"] * 2)


def skip_among_equals(device, then):
    """Like a lazy host, this runs far ahead of its collectives, and long enough for the journal to wrap."""
    works = [dist.all_reduce(torch.ones(4), async_op=True) for _ in range(KEPT_ENTRIES)]
    if dist.get_rank() != 1:
        works.append(dist.all_reduce(torch.ones(4), async_op=True))
    works += [dist.all_reduce(torch.ones(4), async_op=True) for _ in range(300)]
    meet()
    if then == "exit" and dist.get_rank() == 1:
        os._exit(0)
    rest()


@pytest.mark.parametrize(("then", "state"), [("sleep", "is alive"), ("exit", "exited with status 0")])
def test_finds_a_skip_long_before_the_hang(then, state):
    with watched(skip_among_equals, 3, then) as ranks:
        ranks.comes_to(
            f"now: rank 1 fell out of step\nrank 1 has not issued collective {KEPT_ENTRIES + 301} ",
            f"first differ at collective {KEPT_ENTRIES + 1}:",
            f"\n\nrank 1 {state}",
        )


def never_launched(device, hazard):
    out, x = torch.empty(6, device=device), torch.ones(2, device=device)
    dist.all_reduce(x)
    work = dist.all_gather_single(out, x, async_op=True)
    if dist.get_rank() != 1:
        out.cpu()
    elif hazard == "dropped":
        del out, work
        bridge.mark_step()
        rest()
    dist.barrier()


@pytest.mark.parametrize(("hazard", "why"), [("dropped", "released its result"), ("unflushed", "reached no break")])
def test_a_lazy_collective_that_was_issued_but_never_launched(hazard, why):
    with watched(never_launched, 3, hazard, backend="hccl") as ranks:
        last = "in never_launched: dist.barrier()" if hazard == "unflushed" else "in never_launched: rest()"
        text = ranks.comes_to("now: rank 1 fell out of step", "ranks 0, 2: launched it", last)
    assert re.search(f"Collective 2 .* never launched:\n  rank 1: all_gather .*; {why}", text)


def replays(device):
    model = bridge.wrap_in_hpu_graph(Reduce())
    for step in range(20):
        if (dist.get_rank(), step) != (2, 10):
            model(torch.ones(4, device=device)).cpu()
    dist.barrier()


def test_names_the_rank_that_skipped_a_replay():
    with watched(replays, 3, backend="hccl") as ranks:
        ranks.comes_to("now: rank 2 fell out of step", "ranks 0, 1: graph replay at", "rank 2: barrier at")


def stuck_in_native_code(device):
    dist.all_reduce(torch.ones(2))
    mutex = ctypes.create_string_buffer(128)
    for _ in range(2):
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)  # PyDLL keeps the GIL, and no signal ends this wait.


def test_shows_the_stacks_of_ranks_that_agree_and_hold_the_gil(monkeypatch):
    monkeypatch.setattr(rank_processes, "ANSWER_SECONDS", 0.1)
    with watched(stuck_in_native_code, 2) as ranks:
        ranks.comes_to("now: no rank is out of step", *["holding the GIL", "native_code: ctypes.PyDLL(None)"] * 2)
        assert ranks.timeouts_until_hung(allow_idle=True) == 1


def fails(device, how):
    dist.all_reduce(torch.ones(2))
    meet()
    if dist.get_rank() == 2:
        raise SystemExit(3) if how == "exit" else MemoryError("no room for the workspace")
    dist.all_reduce(torch.ones(2))


@pytest.mark.parametrize(("how", "end"), [("raise", "raised MemoryError: no room"), ("exit", "exited with status 3")])
def test_names_the_rank_that_failed_first_and_not_those_that_lost_it(how, end):
    with watched(fails, 3, how) as ranks:
        ranks.comes_to(f"now: rank 2 failed\nrank 2 {end}", "\n\nrank 0 raised", "\n\nrank 1 raised")


def dicts(device, route, fault):
    comm = hpu_tp.Communicator(settings=Settings(broadcast=route))
    for step in range(3):
        now = fault if (comm.rank, step) == (1, 2) else None
        if step == 2:
            meet()
        if now == "raise":
            raise MemoryError("no room for the workspace")
        if now != "skip":
            comm.broadcast_dict(None if comm.rank else {"step": step})
    comm.all_reduce(torch.ones(2, device=device)).cpu()


@pytest.mark.parametrize(("backend", "route"), [("gloo", "gloo"), ("gloo", "queue"), ("hccl", "device")])
def test_names_the_rank_that_skipped_a_dict(backend, route):
    with watched(dicts, 3, route, "skip", backend=backend) as ranks:
        ranks.comes_to("now: rank 1 fell out of step", f"  ranks 0, 2: broadcast_dict at {__file__}:")


def test_does_not_blame_a_rank_that_lost_its_peer_in_a_dict():
    with watched(dicts, 2, "gloo", "raise") as ranks:
        ranks.comes_to("now: rank 1 failed", "\n\nrank 0 raised HpuTpError: broadcast_dict")
