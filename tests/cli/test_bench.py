import json
import re
import shlex
from pathlib import Path

import msgspec
import pytest

from hpu_tp import bridge
from hpu_tp.analysis.events import Stack
from hpu_tp.checks.bench import figures
from hpu_tp.checks.bench.results import BenchReport, Figure, Table
from hpu_tp.checks.built_in import VARIANTS
from hpu_tp.cli.bench import FIGURES
from hpu_tp.plans.probe_file import Case, Costs, Probe, save_probe

MANUAL = (Path(__file__).parents[2] / "docs" / "performance.md").read_text()
USUAL = ("launches", "graphs", "thresholds")


def documented(option):
    return shlex.split(re.search(rf"^hpu-tp (bench (?!--vllm).*{option}.*)$", MANUAL, re.MULTILINE)[1])


def write_probe(version="1.22.0"):
    costs = Costs(launch_us=50, break_us=40, all_reduce_us=60, copy_gb_per_s=1000)
    stack, cases = Stack(group="lazy", bridge_version=version), [Case("costs", "launch", "", "", "agrees")]
    probe = Probe(device="GAUDI2", torch_version="2.7.1", world_size=4, stack=stack, flags={}, costs=costs, cases=cases)
    save_probe(probe, Path("probe.json"))


def test_it_counts_launches_on_the_emulator(run):
    status, out, err = run("bench", "--only", "Launches, thresholds", "--layers", 1, "--tp", 2, "--json", "bench.json")
    assert status == 0, err
    assert "counted-on-emulator" in out
    report = msgspec.json.decode(Path("bench.json").read_bytes(), type=BenchReport)
    assert [cell.median for cell in report.figures["launches"].tables[0].rows["fork"].values()] == [15, 16]


def test_a_narrow_terminal_keeps_the_variants_names_whole(run, monkeypatch):
    cells = {f"TP {tp}, {operands}": [564] for tp in (2, 4, 8) for operands in ("bf16", "FP8")}
    table = Table.of("Launches", "counted-on-emulator", dict.fromkeys(VARIANTS, cells))
    monkeypatch.setattr(figures, "run_bench", lambda *_: BenchReport("", {"launches": Figure([table])}))
    monkeypatch.setenv("COLUMNS", "80")
    out = run("bench")[1]
    assert [name for name in VARIANTS if not re.search(rf"^ +{name}( +564){{6}} *$", out, re.MULTILINE)] == []


def test_a_probe_gives_the_values_to_export(run, monkeypatch):
    write_probe()
    # 40 us copy 40 MB. In 100 us, 864 TFLOP/s project 4,777 tokens through the factor's 9 million weights.
    exports = f"export HPU_TP_ISOLATE_BYTES={2**25} HPU_TP_QK_NORM_TOKENS=4096"
    status, out, _ = run(*documented("--probe"))
    assert status == 0
    assert exports in out.splitlines()
    assert "break_us 40 (probe)" in out and "matmul_tflops 432 (default)" in out and "emulator" not in out

    write_probe("1.19.0+emulated")
    monkeypatch.setenv("HPU_TP_PROBE", "probe.json")
    _, out, _ = run("bench", "--only", "thresholds")
    assert exports in out and "not for a Gaudi" in out


@pytest.mark.parametrize(
    ("extra", "backend", "names"), [([], "gaudi", (*USUAL, "device")), (["--emulate"], "emulator", USUAL)]
)
def test_an_installed_bridge_is_used_and_a_failure_is_reported(run, monkeypatch, extra, backend, names):
    asked = []

    def run_bench(request, chosen, _probe, _show):
        asked.append((request.backend, request.model.dtype, request.tp_sizes, request.batch, tuple(chosen)))
        return BenchReport("", {}, {"device": "a rank died"})

    monkeypatch.setattr(bridge, "installed", lambda: True)
    monkeypatch.setattr(figures, "run_bench", run_bench)
    status, _, err = run(*documented("--batch"), *extra)
    assert asked == [(backend, "float32" if extra else "bfloat16", (8,), 32, names)]
    assert (status, "device: a rank died" in err) == (1, True)
    assert json.loads(Path("gaudi.json").read_text())["failures"] == {"device": "a rank died"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "speed"], "choose from launches"),
        (["--only", ","], "choose from launches"),
        (["--layers", 0], "use a number from 1"),
        (["--rounds", -1], "use a number from 1"),
        (["--batch", 10**6], "use a number from 1"),
        (["--tp", 1], "use 2 or more"),
        (["--tp", 5], "does not divide"),
        (["--model", "nowhere"], "is not a folder"),
        (["--probe", "nowhere.json"], "cannot read the probe"),
        (["--json", "no/folder.json"], "cannot write"),
        (["--model", ".", "--json", "config.json"], "would overwrite"),
        (["--json", "long" * 100], "cannot write"),
    ],
)
def test_bad_input(run, arguments, message):
    status, out, err = run("bench", *arguments)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert message in err


def test_the_help_and_the_manual_name_every_figure(run):
    _, out, _ = run("bench", "--help")
    for name in FIGURES:
        assert name in out and f"`{name}`" in MANUAL
