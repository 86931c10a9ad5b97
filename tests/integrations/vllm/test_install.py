"""The README's install command, beside vLLM."""

import json
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.integrations.vllm.manual import ROOT, vllm_commands


@pytest.mark.parametrize("extra", ["", "[demo]"])
def test_installing_changes_none_of_vllms_packages(tmp_path, extra):
    # A copy, because pip writes into the folder that it builds.
    shutil.copytree(ROOT / "hpu_tp", tmp_path / "hpu_tp", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    install = shlex.split(vllm_commands()[0] + extra)
    command = [sys.executable, "-m", *install, "--dry-run", "--report", "report.json", "--no-build-isolation"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=240)

    assert done.returncode == 0, done.stdout + done.stderr
    changed = json.loads((tmp_path / "report.json").read_text())["install"]
    assert [package["metadata"]["name"] for package in changed] == ["hpu-tp"]
    assert ("Requirement already satisfied: transformers" in done.stdout) == bool(extra)
