"""Starting the emulator: its flags, its face, and a whole script from import to exit."""

import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hpu_tp import emulator
from hpu_tp.emulator.flags import Flags
from hpu_tp.emulator.unsupported import check_torch
from hpu_tp.errors import InputError
from tests.ranks import run_on_ranks

MANUAL = Path(__file__).parents[2] / "docs" / "emulator.md"


def loaded():
    import habana_frameworks.torch as htorch

    groups = [name.rpartition(".")[2] for name in sys.modules if re.search(r"\._hccl\w*_C$", name)]
    state = htorch.utils.internal.is_lazy(), htorch.utils.debug._is_enabled_lazy_collectives()
    assert importlib.metadata.version("habana-torch-plugin") == "1.19.0+emulated"
    assert torch.hpu is htorch.hpu and torch.hpu.metrics.metric_global("recipe_cache") is None
    assert htorch.distributed.hccl.initialize_distributed_hpu() == (1, 0, 0)
    return groups, state


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, (["_hccl_lazy_C"], (True, True))),
        ({"PT_HPU_ENABLE_LAZY_COLLECTIVES": "FALSE"}, (["_hccl_C"], (True, False))),
        ({"PT_HPU_LAZY_MODE": "0"}, (["_hccl_eager_C"], (False, True))),
    ],
)
def test_the_flags_pick_one_group(env, expected):
    assert run_on_ranks(loaded, 1, env=env) == [expected]


@pytest.mark.parametrize(
    "setting",
    [
        "PT_HPU_LAZY_MODE=3",
        "PT_HPU_LAZY_MODE=",
        "PT_HPU_ENABLE_LAZY_COLLECTIVES=yes",
        "PT_HPU_MAX_COMPOUND_OP_SIZE=many",
        "PT_HPU_LAZY_ACC_VIEW_OPS_MODE=1",
        "PT_HPU_EMULATE_DISTRIBUTED=1",
        "PT_HPU_AUTOCAST_FP32_OPS_LIST=ops.txt",
    ],
)
def test_a_bad_or_unemulated_flag_is_named(setting):
    name, value = setting.split("=")
    with pytest.raises(InputError, match=f"{name}='{value}'"):
        Flags({name: value})


def test_a_torch_without_python_devices_is_refused(monkeypatch):
    monkeypatch.delattr(torch._C, "_acc")
    with pytest.raises(InputError, match=r"cannot run on torch .* pip install torch=="):
        check_torch()


def test_the_face_is_hidden_and_the_package_loads_no_torch():
    code = "import sys, importlib.util, hpu_tp.emulator\n"
    code += "print('torch' in sys.modules, importlib.util.find_spec('habana_frameworks'))"
    env = {**os.environ, "PYTHONPATH": ""}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True, timeout=60) == "False None\n"
    assert emulator.environment({"PYTHONPATH": "mine"})["PYTHONPATH"] == f"{emulator.FACE}{os.pathsep}mine"


def test_the_manuals_example_runs_and_exits_cleanly(tmp_path):
    script, command, output = re.findall(r"```\w+\n(.*?)```", MANUAL.read_text(), re.DOTALL)[:3]
    (tmp_path / "example.py").write_text(script)
    arguments = [sys.executable, "-m", "hpu_tp", *command.split()[2:]]
    env = {**os.environ, **dict([command.split()[0].split("=")])}
    result = subprocess.run(arguments, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (0, output), result.stderr
