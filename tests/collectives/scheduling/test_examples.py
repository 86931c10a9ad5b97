"""Each example runs as a script. Ranks that have already imported torch run several in turn."""

import contextlib
import io
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.ranks import run_on_ranks

ROOT = Path(__file__).parents[3]
PRINTED = {
    "grouped_collectives": "gathered [1.0, 1.0, 2.0, 2.0] and [0, 7, 1, 7]\nsummed [3.0, 3.0] and [1, 14]\n",
    "metadata_broadcast": "rank 1 got [5, 6] and {'lengths': (3, 4), 'bias': None}\n"
    "rank 1 got [5, 7] and {'lengths': (4, 4), 'bias': None}\n",
    "wire_precision": "1024 bytes as bfloat16\n32 bytes as float32\n",
    "sharded_training": "20 steps, equal to the blocking form: True\n",
}


def run_example(name, *arguments):
    path = str(ROOT / "examples" / f"{name}.py")
    with (
        mock.patch("sys.argv", [path, *arguments]),
        mock.patch("torch.distributed.init_process_group"),
        mock.patch("torch.distributed.destroy_process_group"),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(path, run_name="__main__")
    return printed.getvalue()


def run_small_examples():
    return {name: run_example(name) for name in PRINTED}


def test_the_examples_for_two_ranks():
    first, second = run_on_ranks(run_small_examples)
    assert {name: first[name] + second[name] for name in PRINTED} == PRINTED


def test_the_example_of_crossing_groups():
    printed = run_on_ranks(run_example, 4, "crossing_groups")[0]
    assert printed == "[2, 18, 8] torch.bfloat16, equal to the serial form: True\n"


def run_benchmark():
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(ROOT / "benchmarks" / "scheduling_rank.py"))["measure"](rounds=1, shrink=64, one_host=True)
    return printed.getvalue()


def test_the_benchmark_compares_every_technique():
    printed = run_on_ranks(run_benchmark, 4, emulate=False)[0]
    assert printed.count(" 1.00x") >= 7
    assert "native, 131,072 bytes" in printed
    assert "bf16, 65,536 bytes" in printed


@pytest.mark.parametrize(("option", "status"), [("--help", 0), ("--rounds=0", 2)])
def test_the_benchmark_reads_its_options(option, status):
    command = [sys.executable, ROOT / "benchmarks" / "scheduling.py", option]
    assert subprocess.run(command, capture_output=True, timeout=60).returncode == status
