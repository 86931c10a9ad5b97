import os
import subprocess
import sys
from pathlib import Path

import pytest

from hpu_tp import emulator
from hpu_tp.checks.doctor.flags import unreadable_flags
from hpu_tp.settings import Settings

PRESETS = Path(__file__).parents[2] / "env"
LAZY = {"PT_HPU_LAZY_MODE": "1", "PT_HPU_ENABLE_LAZY_COLLECTIVES": "true"}
EXPECTED = {
    "gaudi-lazy.sh": {**LAZY, "HPU_TP_MODE": "safe"},
    "gaudi-compile.sh": {"PT_HPU_LAZY_MODE": "0", "PT_HPU_ENABLE_LAZY_COLLECTIVES": "false", "HPU_TP_MODE": "safe"},
    "minimax-m2.sh": {"HPU_TP_MODE": "safe", "HPU_TP_QK_NORM": "adaptive"},
    "emulator.sh": {**LAZY, "PYTHONPATH": str(emulator.FACE), "GLOO_SOCKET_IFNAME": "lo"},
}


def shell(program, name="bash", **env):
    env["PATH"] = f"{Path(sys.executable).parent}:{os.defpath}"
    result = subprocess.run([name, "-euc", program], env=env, cwd=PRESETS.parent, capture_output=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, b"")
    return result.stdout.decode()


def variables(program, name="bash", **env):
    pairs = (entry.split("=", 1) for entry in shell(f"{program}; env -0", name, **env).split("\0")[:-1])
    return {key: value for key, value in pairs if key not in ("PATH", "PWD", "SHLVL", "_")}


@pytest.mark.parametrize("name", ["bash", "sh"])
@pytest.mark.parametrize("preset", EXPECTED)
def test_a_copy_of_a_preset_works(tmp_path, preset, name):
    copy = tmp_path / "my preset.sh"
    copy.write_bytes((PRESETS / preset).read_bytes())
    found = variables(f". '{copy}'", name)
    assert found == EXPECTED[preset]
    assert Settings.from_env(found).mode == "safe"
    assert not list(unreadable_flags(found))


def test_a_checkout_on_windows_keeps_the_line_ends_of_shell_files(tmp_path):
    shell(f"git -c core.autocrlf=true checkout-index --prefix='{tmp_path}/' env/*.sh scripts/test README.md")
    with_returns = [path.name for path in tmp_path.rglob("*") if path.is_file() and b"\r" in path.read_bytes()]
    assert with_returns == ["README.md"]


def test_presets_keep_the_users_mode_plan_and_path():
    assert variables(". env/gaudi-lazy.sh; . env/minimax-m2.sh", HPU_TP_MODE="off")["HPU_TP_MODE"] == "off"
    assert Settings.from_env(variables(". env/gaudi-lazy.sh; . env/minimax-m2.sh", HPU_TP_PLAN="p")).mode == "auto"
    assert variables(". env/emulator.sh; . env/emulator.sh", PYTHONPATH="a")["PYTHONPATH"] == f"{emulator.FACE}:a"


def test_plain_python_gets_the_emulator():
    script = "import torch, habana_frameworks.torch; x = torch.ones(2).to('hpu') + 1; print(x.device.type, x.tolist())"
    assert shell(f'. env/emulator.sh; cd /; python -c "{script}"') == "hpu [2.0, 2.0]\n"
