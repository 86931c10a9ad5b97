"""torch's `fake` backend gives a group a size, and no peers to meet."""

import pytest
import torch
import torch.distributed as dist

import hpu_tp
from hpu_tp.errors import InputError
from tests.collectives.scheduling.support import MODES, communicator
from tests.ranks import run_on_ranks


def on_a_fake_group():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=8)
    x = torch.ones(8, 3)
    for mode in MODES:
        comm = communicator(mode, start_timeout=1)
        assert comm.all_reduce_(x) is x
        results = [comm.all_reduce(x), comm.all_gather(x), comm.reduce_scatter(x), comm.all_to_all(x)]
        results += [*comm.all_reduce_many([x]), *comm.all_gather_many([x, x]), comm.broadcast(x)]
        assert [tuple(each.shape) for each in results] == [
            (8, 3),
            (8, 24),
            (1, 3),
            *[(8, 3)] * 2,
            *[(64, 3)] * 2,
            (8, 3),
        ]
        assert comm.broadcast_dict({"a": 1}, src=1) == {"a": 1}
        with pytest.raises(InputError, match="fake backend has no rank 0"):
            comm.broadcast_dict(None)
        broadcast = hpu_tp.ParameterBroadcast(torch.nn.Linear(2, 2), comm)
        broadcast.start()
        broadcast.wait()


def test_a_communicator_waits_for_nobody():
    run_on_ranks(on_a_fake_group, 1, emulate=False)
