"""The runners' code cannot be committed, so only scripts/check-runner's refusals are tested here."""

import subprocess

import pytest

from tests.integrations.vllm.checkout import choose_runner
from tests.integrations.vllm.processes import ROOT


def test_a_folder_that_holds_no_runner_is_refused(tmp_path):
    result = subprocess.run([ROOT / "scripts/check-runner", tmp_path], capture_output=True, text=True, timeout=120)

    assert result.returncode == 2
    assert "is not a checkout of vllm-gaudi or vllm-fork" in result.stderr


def test_the_fork_needs_its_extension(tmp_path, capsys):
    (tmp_path / "vllm/platforms").mkdir(parents=True)
    (tmp_path / "vllm/platforms/hpu.py").touch()
    with pytest.raises(SystemExit, match="2"):
        choose_runner([str(tmp_path)])

    assert "pass a checkout of it as the second argument" in capsys.readouterr().err
