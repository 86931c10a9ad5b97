import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import hpu_tp
from hpu_tp import bridge
from tests.ranks import run_on_ranks

FLAGS = ("PT_HPU_LAZY_MODE", "PT_HPU_ENABLE_LAZY_COLLECTIVES")


def state_after_changing_the_flags():
    os.environ.update(PT_HPU_LAZY_MODE="0" if os.environ["PT_HPU_LAZY_MODE"] == "1" else "1")
    os.environ.update(PT_HPU_ENABLE_LAZY_COLLECTIVES="true")
    return bridge.state()


@pytest.mark.parametrize(
    ("values", "expected"),
    [(("0", "true"), bridge.State.EAGER), (("1", "0"), bridge.State.LAZY), (("1", "1"), bridge.State.LAZY_COLLECTIVES)],
)
def test_state_is_what_was_loaded_and_not_what_the_variables_say(values, expected):
    assert run_on_ranks(state_after_changing_the_flags, 1, env=dict(zip(FLAGS, values, strict=True))) == [expected]


def test_variables_alone_make_no_bridge(monkeypatch):
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "1")
    assert bridge.state() is bridge.State.ABSENT


def test_enabling_sets_only_what_the_user_left_unset(monkeypatch):
    monkeypatch.setattr(os, "environ", {"PT_HPU_ENABLE_LAZY_COLLECTIVES": "false"})
    hpu_tp.enable_lazy_collectives()
    assert os.environ == {"PT_HPU_LAZY_MODE": "1", "PT_HPU_ENABLE_LAZY_COLLECTIVES": "false"}


def enable_too_late():
    with pytest.raises(hpu_tp.HpuTpError, match="too late to enable lazy collectives"):
        hpu_tp.enable_lazy_collectives()


def test_enabling_after_the_import_is_an_error():
    run_on_ranks(enable_too_late, 1, env={"PT_HPU_ENABLE_LAZY_COLLECTIVES": ""})


def capture_with_a_late_flag():
    os.environ["PT_HPU_ENABLE_LAZY_COLLECTIVES"] = "true" if dist.get_rank() else ""
    comm, x = hpu_tp.Communicator(), torch.ones(1).to("hpu")
    harmless, summing = torch.nn.Identity(), torch.nn.Identity()
    harmless.forward = lambda x: x + 1
    summing.forward = comm.all_reduce
    values = [bridge.wrap_in_hpu_graph(harmless)(x).item(), summing(x).item()]
    with pytest.raises(hpu_tp.HpuTpError) as refusal:
        bridge.wrap_in_hpu_graph(summing)(x)
    return values, str(refusal.value)


def test_one_late_flag_stops_all_ranks_and_only_at_a_captured_collective():
    for values, refusal in run_on_ranks(capture_with_a_late_flag, 2, env={"PT_HPU_ENABLE_LAZY_COLLECTIVES": ""}):
        assert values == [2, 2]
        assert refusal.startswith("on rank 1, PT_HPU_ENABLE_LAZY_COLLECTIVES=true was set after habana_frameworks")


def test_importing_and_enabling_load_neither_torch_nor_the_bridge():
    program = "import sys, hpu_tp; hpu_tp.enable_lazy_collectives(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60, check=True)
    assert not {"torch", "habana_frameworks", "typer", "rich", "numpy"} & set(loaded.stdout.split())
