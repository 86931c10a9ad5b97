import sys

import pytest

from tests.commands import output_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")

PROGRAM = """
import atexit, os, torch, torch.distributed as dist

def new_threads(before=len(os.listdir("/proc/self/task"))):
    return len(os.listdir("/proc/self/task")) - before

atexit.register(lambda: print({at_exit}))  # It runs after hpu_tp's handler.
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
import hpu_tp
from hpu_tp.collectives.stock import Stock
wrappers = [hpu_tp.Communicator(), hpu_tp.Communicator(settings=hpu_tp.Settings(mode="off")), Stock()]
dist.barrier()
{ending}
"""


def test_no_thread_of_a_destroyed_group_outlives_the_exit_handlers():
    ending = "dist.destroy_process_group(); print(new_threads() > 0)"
    assert output_of(sys.executable, "-c", PROGRAM.format(at_exit="new_threads()", ending=ending)) == "True\n0\n"


def test_an_exit_handler_can_use_an_open_group():
    program = PROGRAM.format(at_exit="wrappers[0].all_reduce(torch.tensor(3)).item()", ending="")
    assert output_of(sys.executable, "-c", program) == "3\n"
