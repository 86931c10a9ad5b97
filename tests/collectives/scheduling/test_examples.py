"""Each example runs as a script. Ranks that have already imported torch run several in turn."""

import subprocess
import sys

from tests.collectives.scheduling.support import ROOT, run_example
from tests.ranks import run_on_ranks

PRINTED = {
    "grouped_collectives": "gathered [1.0, 1.0, 2.0, 2.0] and [0, 7, 1, 7]\nsummed [3.0, 3.0] and [1, 14]\n",
    "metadata_broadcast": "rank 1 got [5, 6] and {'lengths': (3, 4), 'bias': None}\n"
    "rank 1 got [5, 7] and {'lengths': (4, 4), 'bias': None}\n",
    "wire_precision": "1024 bytes as bfloat16\n32 bytes as float32\n",
    "sharded_training": "20 steps, equal to the blocking form: True\n",
}


def run_small_examples():
    return {name: run_example(name) for name in PRINTED}


def test_the_examples_for_two_ranks():
    first, second = run_on_ranks(run_small_examples)
    assert {name: first[name] + second[name] for name in PRINTED} == PRINTED


def test_the_example_of_crossing_groups():
    printed = run_on_ranks(run_example, 4, "crossing_groups")[0]
    assert printed == "[2, 18, 8] torch.bfloat16, equal to the serial form: True\n"


def run_benchmark(*options):
    command = [sys.executable, "benchmarks/scheduling.py", *options]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)


def test_the_benchmark_compares_every_technique():
    done = run_benchmark("--loopback-only", "--rounds=1", "--shrink=64")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(" 1.00x") >= 7  # Seven plain forms, and any technique that ties with its own.
    assert "native, 131,072 bytes" in done.stdout
    assert "bf16, 65,536 bytes" in done.stdout


def test_the_benchmark_refuses_zero_rounds():
    done = run_benchmark("--rounds=0")
    assert done.returncode == 2
    assert "--rounds: invalid positive value: '0'" in done.stderr
