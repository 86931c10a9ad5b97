import json
import re
import shlex
from pathlib import Path
from xml.etree import ElementTree

import msgspec
import pytest

from hpu_tp import bridge
from hpu_tp.analysis.events import Stack
from hpu_tp.checks.bench import figures
from hpu_tp.checks.bench.results import Figure, Report, Spread, Table
from hpu_tp.plans.probe_file import Case, Costs, Probe, save_probe
from hpu_tp.reports.bench import refreshed
from hpu_tp.reports.bench_chart import chart

MANUAL = (Path(__file__).parents[2] / "docs" / "performance.md").read_text()


def documented(option):
    return shlex.split(re.search(rf"^hpu-tp (bench .*{option}.*)$", MANUAL, re.MULTILINE)[1])


def write_probe(version="1.22.0"):
    costs = Costs(launch_us=50, break_us=40, all_reduce_us=60, copy_gb_per_s=1000)
    stack, cases = Stack(group="lazy", bridge_version=version), [Case("costs", "launch", "", "", "agrees")]
    probe = Probe(device="GAUDI2", torch_version="2.7.1", world_size=4, stack=stack, flags={}, costs=costs, cases=cases)
    save_probe(probe, Path("probe.json"))


def test_the_documented_command_refreshes_the_page_and_the_chart(run):
    Path("docs").mkdir()
    page = Path("docs/performance.md")
    page.write_text(MANUAL)
    status, out, err = run(*documented("--markdown"), "--only", "Launches, thresholds", "--layers", 1, "--tp", 2)

    assert status == 0, err
    assert "counted-on-emulator" in out and "MISSED" in out
    report = msgspec.json.decode(Path("bench.json").read_bytes(), type=Report)
    assert report.figures["launches"].tables[0].rows["stock fork"]["TP 2, bf16"].median == 15
    assert "| stock fork | 15 | 16 |" in page.read_text()
    block = re.compile(r"<!-- bench launches -->.*?<!-- end -->", re.DOTALL)
    assert block.sub("", page.read_text()) == block.sub("", MANUAL)  # So the page's thresholds are up to date, too.
    texts = list(ElementTree.parse("docs/launches.svg").getroot().itertext())
    assert {"stock fork", "15", "16", "floor: 4 collectives", "Counted on the emulator, not on a Gaudi"} <= set(texts)


def test_a_probe_gives_the_values_to_export(run, monkeypatch):
    write_probe()
    # 40 us copy 40 MB. In 100 us, 864 TFLOP/s project 2,616 tokens through the 16.5 million extra weights.
    exports = f"export HPU_TP_ISOLATE_BYTES={2**25} HPU_TP_QK_NORM_TOKENS=2048"
    status, out, _ = run(*documented("--probe"))
    assert status == 0
    assert exports in out.splitlines()
    assert "break_us 40 (probe)" in out and "matmul_tflops 432 (default)" in out and "emulator" not in out

    write_probe("1.19.0+emulated")
    monkeypatch.setenv("HPU_TP_PROBE", "probe.json")
    _, out, _ = run("bench", "--only", "thresholds")
    assert exports in out and "not for a Gaudi" in out


@pytest.mark.parametrize(
    ("extra", "backend", "names"), [([], "gaudi", figures.ON_GAUDI), (["--emulate"], "emulator", figures.ON_EMULATOR)]
)
def test_an_installed_bridge_is_used_and_a_failure_is_reported(run, monkeypatch, extra, backend, names):
    asked = []

    def run_bench(session, chosen, _show):
        asked.append((session.backend, session.tp_sizes, session.batch, tuple(chosen)))
        return Report("", {}, {"device": "a rank died"})

    monkeypatch.setattr(bridge, "installed", lambda: True)
    monkeypatch.setattr(figures, "run_bench", run_bench)
    status, _, err = run(*documented("--batch"), *extra)
    assert asked == [(backend, (8,), 32, names)]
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
        (["--json", "page.md", "--markdown", "page.md"], "would overwrite"),
        (["--model", ".", "--json", "config.json"], "would overwrite"),
        (["--json", "long" * 100], "cannot write"),
        (["--only", "calls", "--chart", "a.svg"], "add it to --only"),
        (["--markdown", "binary"], "as UTF-8"),
    ],
)
def test_bad_input(run, arguments, message):
    Path("binary").write_bytes(b"\xff\xfe")
    status, out, err = run("bench", *arguments)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert message in err


def test_the_help_and_the_manual_name_every_figure(run):
    _, out, _ = run("bench", "--help")
    for name in figures.FIGURES:
        assert name in out and f"`{name}`" in MANUAL


def report_titled(title):
    rows = {name: {"TP 2, bf16": Spread.of([4]), "TP 2, FP8": Spread.of([5])} for name in ("a", "floor: collectives")}
    return Report("", {"launches": Figure([Table(title, "counted-on-emulator", rows)])})


def test_refreshing_keeps_the_users_text():
    page = "\ufeffMine\r\n<!-- bench launches -->\r\nAlso mine\r\n<!-- bench calls -->\r\n<!-- end -->\r\n"
    once = refreshed(page, report_titled("First"))
    assert once.startswith(page) and "\n" not in once.replace("\r\n", "")
    assert refreshed(once, report_titled("Second")) == once.replace("First", "Second")


def test_a_checkpoints_name_stays_text():
    report = report_titled("Launches: <b>&[x]<!-- end -->")
    assert refreshed("", report).count("<!-- end -->") == 1
    drawn = ElementTree.fromstring(chart(report.figures["launches"].tables[0]))
    assert "<b>&[x]<!-- end -->, TP 2" in drawn.itertext()
