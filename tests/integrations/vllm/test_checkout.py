"""The runners' code cannot be committed, so only scripts/check-runner's refusals are tested here."""

import subprocess

import pytest

from tests.integrations.vllm.processes import ROOT


@pytest.mark.parametrize(
    ("file", "message"),
    [("README.md", "is not a checkout of vllm-gaudi or vllm-fork"), ("vllm/platforms/hpu.py", "second argument")],
)
def test_a_folder_that_cannot_be_run_is_refused(tmp_path, file, message):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).touch()
    result = subprocess.run([ROOT / "scripts/check-runner", tmp_path], capture_output=True, text=True, timeout=120)

    assert result.returncode == 2
    assert message in result.stderr
