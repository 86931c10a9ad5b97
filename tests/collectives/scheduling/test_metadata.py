import collections
import fractions
import gc
import itertools
import os
import pickle
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from hpu_tp import bridge
from hpu_tp.collectives.metadata_format import ObjectCodec
from hpu_tp.collectives.scheduling import routes
from hpu_tp.collectives.scheduling.routes import Framed, Routes
from hpu_tp.emulator.transport import GlooWire
from hpu_tp.errors import HpuTpError, InputError
from tests.collectives.scheduling.support import assert_same, communicator, data, device, launches_of, on_ranks


def everything():
    def on_device(*case):
        return data(len(case[0]), *case).to(device())

    return {
        "tokens": on_device((3, 2), torch.int64),
        "strided": on_device((4, 3), torch.int64).t(),
        "odd": on_device((3,), torch.bool),
        "short": [on_device((3,), torch.int16), data(1, (3,), torch.int16)],
        "scalar": on_device((), torch.bfloat16),
        "empty": [on_device((0, 3), torch.int64), on_device((0,), torch.float16), torch.empty(2, 0)],
        "host": [data(1, (5,), torch.bfloat16), data(2, (2, 3)).t(), torch.tensor([2**40 + 1]), torch.tensor(True)],
        "one of a column": data(3, (2, 3), torch.int64)[:1, 0],
        "nested": {"deeper": ({7: [on_device((2, 2), torch.float32), None]}, [], (), {})},
        "plain": [None, True, -(2**63), 0.1, float("inf"), "é", b"\0", ["tensor", 0, 0]],
        (1, "key"): collections.OrderedDict(b={1, 2}, a=frozenset("x"), shape=torch.Size([2]), dtype=torch.bfloat16),
    }


def assert_equal(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert got.device == expected.device
        assert_same(got, expected)
    elif isinstance(expected, dict):
        assert_equal(list(got.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_equal(*pair)
    else:
        assert got == expected


def sent(comm, values, src=0, **options):
    return comm.broadcast_dict(values if comm.rank == src else None, src, **options)


@on_ranks()
def test_every_value_survives_every_route():
    settings = [("off", None), ("safe", None), ("auto", "device"), ("safe", "queue"), ("auto", "auto")]
    for mode, route in settings:
        comm = communicator(mode, broadcast=route)
        for src in (0, comm.size - 1):
            for values in ({}, everything(), {"long": list(range(3001))}, {"longer": bytes(300_001)}, {}):
                assert_equal(sent(comm, values, src), values)


@on_ranks("gloo 2")
def test_messages_around_the_size_of_a_frame():
    route = communicator().routes.gloo
    for length in (4087, 0, 4088, 0, 4089, 4089, 8184, 1):
        message = bytes(index % 251 for index in range(length))
        if dist.get_rank():
            assert route.receive(0) == message
        else:
            route.send(message, 0)


def test_a_message_like_the_last_takes_one_broadcast():
    sizes = []
    route = Framed(lambda frame, src: sizes.append(len(frame)))
    for length in (100, 5000, 6000):
        route.send(bytes(length), 0)
    assert sizes == [4096, 4096, 912, 8192]


@on_ranks("lazy 2")
def test_launches_grow_with_dtypes_and_not_with_tensors():
    def count(comm, tensors, kinds):
        values = {index: data(index, (4,), kinds[index % len(kinds)]).to("hpu") for index in range(tensors)}
        return launches_of(lambda: sent(comm, values | {"host": torch.ones(3), "lengths": [1, 2]}))

    kinds = [torch.int64, torch.bfloat16, torch.int32]
    cutting_up = dist.get_rank()  # The receivers' copies, which would join their next launch.
    for mode in ("safe", "auto"):
        comm = communicator(mode)
        counts = [count(comm, 0, kinds), count(comm, 6, kinds[:1]), count(comm, 6, kinds), count(comm, 18, kinds)]
        assert counts == [0, 1 + cutting_up, 3 + cutting_up, 3 + cutting_up], (mode, counts)
    assert count(communicator("off"), 18, kinds) == 18
    assert count(communicator(broadcast="device"), 18, kinds) == 4 + cutting_up


@on_ranks("lazy 2")
def test_received_tensors_are_not_views():
    comm = communicator()
    values = sent(comm, {name: data(0, (2, 3)).to("hpu") for name in "abc"})
    assert not any(map(bridge.is_view, values.values()))


@on_ranks("gloo 4")
def test_the_source_is_a_rank_of_the_group():
    odd = dist.new_group([1, 3])
    if dist.get_rank() % 2:
        assert sent(communicator(group=odd), {"from": dist.get_rank()}, src=1) == {"from": 3}


@on_ranks("gloo 4")
def test_all_ranks_take_the_route_that_rank_0_found_fastest():
    for favourite, other in (("queue", "gloo"), ("gloo", "queue")):
        comm = communicator(broadcast="auto")
        own = other if comm.rank else favourite
        with mock.patch.object(Routes, "_time", side_effect=[own != "gloo", own != "queue"]) as timing:
            assert [sent(comm, {"step": step}) for step in (1, 2)] == [{"step": 1}, {"step": 2}]
        assert (comm.routes.name, timing.call_count) == (favourite, 2)


@on_ranks("gloo 2")
def test_the_queue_needs_pyzmq_on_every_rank_and_one_host():
    with mock.patch.dict(sys.modules, {"zmq": None} if dist.get_rank() else {}):
        with pytest.raises(InputError, match="rank 1 has no pyzmq"):
            sent(communicator(broadcast="queue"), {})
        comm = communicator(broadcast="auto")
        assert (sent(comm, {}), comm.routes.name) == ({}, "gloo")
    elsewhere = mock.patch.object(routes, "_network", return_value=str(os.getpid()))
    with elsewhere, pytest.raises(InputError, match="rank 1 does not share a Linux host"):
        sent(communicator(broadcast="queue"), {})


@on_ranks("gloo 2")
def test_the_queue_never_has_a_file_that_a_kill_could_leave():
    connect, files = routes._Queue.connect, []
    with tempfile.TemporaryDirectory() as folder, mock.patch("tempfile.tempdir", folder):
        working_folder = Path.cwd()
        os.chdir(folder)
        with mock.patch.object(routes._Queue, "connect", lambda q: (files.append(os.listdir(folder)), connect(q))):  # noqa: PTH208
            assert sent(communicator(broadcast="queue"), {"a": 1}) == {"a": 1}
        os.chdir(working_folder)
    assert files == [[]]


def test_the_queue_admits_no_other_user():
    name = f"test-{os.getpid()}"
    with mock.patch("os.geteuid", return_value=os.geteuid() + 1):
        guarded = routes._Queue(name, 0, 2, 0.3)
    with mock.patch.object(routes, "_LINGER_MS", 0):
        stranger = routes._Queue(name, 1, 2, 0.3)
        for queue in (stranger, guarded):  # The stranger's greeting is on its way before the other listens for it.
            with pytest.raises(HpuTpError, match="did not call it"):
                queue.connect()
        del queue, stranger, guarded
        gc.collect()


class Mailbox:
    """A route whose sender does not wait, like vLLM's queue."""

    def __init__(self, name):
        self._store, self._name, self._count = dist.distributed_c10d._get_default_store(), name, itertools.count()

    def send(self, message, src):
        self._store.set(f"{self._name}/{next(self._count)}", message)

    def receive(self, src):
        return self._store.get(f"{self._name}/{next(self._count)}")


def queued(transport, label, parts, *channel):
    """A real device queues a collective and lets the host go on. The emulator's would wait for the other rank."""
    return [part if peer == transport.rank or "broadcast" not in label else b"" for peer, part in enumerate(parts)]


@on_ranks("lazy 2")
def test_a_rank_that_skips_a_dict_is_told_so_on_every_route():
    for name, replayed in itertools.product(("gloo", "queue", "device", "auto", "a caller's"), (False, True)):
        comm = communicator(broadcast=None if name == "a caller's" else name)
        route = Mailbox(f"{name} {replayed}") if name == "a caller's" else None
        model, x = torch.nn.Identity(), torch.ones(1).to("hpu")
        model.forward = comm.all_reduce
        if replayed:
            bridge.wrap_in_hpu_graph(model, disable_tensor_cache=True)
        model(x)
        assert sent(comm, {"step": 0}, route=route) == {"step": 0}
        if comm.rank == 0:
            with mock.patch.object(GlooWire, "swap", queued):  # Its device broadcast meets nobody.
                sent(comm, {"step": 1}, route=route)
        else:
            with mock.patch.object(GlooWire, "swap", queued):
                model(x)
            with pytest.raises(HpuTpError, match="out of step with rank 0"):
                sent(comm, None, route=route)


@on_ranks("lazy 2")
def test_ranks_that_capture_at_different_times_are_in_step():
    comm, model = communicator(), torch.nn.Identity()
    model.forward = lambda x, key: comm.all_reduce(x)
    bridge.wrap_in_hpu_graph(model, disable_tensor_cache=comm.rank == 0)
    # For a 0-dim input on the host, later releases have another replay method.
    for step, key in enumerate([1, 1, 1 + comm.rank, torch.tensor(0.5), torch.tensor(0.5)]):
        model(torch.ones(1).to("hpu"), key, bypass_hpu_graphs=comm.rank == 1 and step in (1, 4))
        assert sent(comm, {"step": step}) == {"step": step}


@on_ranks("gloo 2")
def test_what_cannot_be_sent_fails_on_all_ranks_and_spoils_nothing():
    comm, endless = communicator(), []
    endless.append(endless)
    refused = {
        "holds a Fraction": {"x": [fractions.Fraction(1, 3)]},
        "contains itself": {"x": endless},
        "sparse": {"x": torch.eye(2).to_sparse()},
        "can't serialize ints": {"x": 2**70},
        "passed NoneType": None,
    }
    for reason, values in refused.items():
        with pytest.raises(InputError, match=reason):
            sent(comm, values)
    with pytest.raises(InputError, match="src=2 is not a rank"):
        sent(comm, {}, src=2)
    values = refused["holds a Fraction"]
    assert sent(comm, values, objects=ObjectCodec(pickle.dumps, pickle.loads)) == values


@on_ranks("gloo 2")
def test_a_receiver_gives_up_on_a_silent_sender():
    for route in ("gloo", "queue"):
        comm = communicator(broadcast=route, broadcast_timeout=2)
        sent(comm, {})
        if comm.rank == (route == "gloo"):
            with pytest.raises(HpuTpError, match="did not call it within 2 s"):
                comm.broadcast_dict(None, src=1 - comm.rank)
        dist.barrier()
