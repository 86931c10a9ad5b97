"""The scripts and benchmarks that the manual names, at sizes that take seconds."""

import re
import shutil
import sys
from importlib.metadata import version

from tests.commands import ROOT, finished, layered_environment, output_of


def test_the_demo():
    assert re.search(r"auto_adaptive .* 6 ", output_of(ROOT / "scripts/demo", "--layers", "1", "--no-reference"))


def test_the_fuzz_campaign():
    counts = output_of(ROOT / "scripts/fuzz", "--programs", "10")
    assert "10 generated" in counts and int(re.search(r"(\d+) right with all breaks", counts)[1]) == 9
    assert " 0 unsafe verdicts" in counts


def test_the_fault_trials():
    summary = output_of(ROOT / "scripts/fault-trials", "--trials", "1", "--kind", "wrong")
    assert summary.startswith("wrong: exact in 1 of 1; 1 plans passed a fresh verify")


def test_the_analysis_benchmark():
    """Its status depends on timings, so it is not checked."""
    lines = finished(sys.executable, "benchmarks/analysis.py", "20000", cwd=ROOT).stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["2,000", "20,000", "Ten", *["With"] * 5]


def test_the_tests_on_another_version(tmp_path):
    """This Python and its torch stand in for the others, which take gigabytes to download."""
    shutil.copytree(ROOT, tmp_path, ignore=shutil.ignore_patterns(".*", "*.egg-info"), dirs_exist_ok=True)
    torch = version("torch").partition("+")[0]
    layered_environment(tmp_path / f".venv-{sys.version_info.major}.{sys.version_info.minor}-torch-{torch}")
    report = output_of(tmp_path / "scripts/test-versions", sys.executable, torch, "-k", "test_paths_keep_their_case")
    assert "1 passed" in report
