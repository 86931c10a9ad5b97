import re
import sys
from xml.etree import ElementTree

import pytest

from benchmarks.figures.__main__ import figures
from benchmarks.figures.page import chart, refreshed
from hpu_tp.checks.bench.results import BenchReport, Figure, Spread, Table
from hpu_tp.errors import InputError
from tests.commands import ROOT, output_of


def test_the_command_refreshes_the_page_and_the_chart(tmp_path):
    before = (ROOT / "benchmarks/README.md").read_text()
    page, drawing = tmp_path / "page.md", tmp_path / "launches.svg"
    page.write_text(before)
    options = ["--markdown", page, "--chart", drawing, "--only", "launches", "--layers", 1, "--tp", 2]
    out = output_of(sys.executable, "-m", "benchmarks.figures", *options, cwd=ROOT)

    assert "counted-on-emulator" in out and "MISSED" in out
    assert "| stock | 15 | 16 |" in page.read_text()
    block = re.compile(r"<!-- bench launches -->.*?<!-- end -->", re.DOTALL)
    assert block.sub("", page.read_text()) == block.sub("", before)
    texts = set(ElementTree.parse(drawing).getroot().itertext())
    assert {"stock", "15", "16", "floor: 4 collectives", "Counted on the emulator, not on a Gaudi"} <= texts


def test_bad_outputs_are_refused_before_anything_is_measured(tmp_path):
    (binary := tmp_path / "binary").write_bytes(b"\xff\xfe")
    with pytest.raises(InputError, match="as UTF-8"):
        figures(markdown=binary)
    with pytest.raises(InputError, match="would overwrite"):
        figures(json=binary, markdown=binary)
    with pytest.raises(InputError, match="add it to --only"):
        figures(only=["calls"], chart=tmp_path / "a.svg")


def report_titled(title):
    rows = {name: {"TP 2, bf16": Spread.of([4]), "TP 2, FP8": Spread.of([5])} for name in ("a", "floor: collectives")}
    return BenchReport("", {"launches": Figure([Table(title, "counted-on-emulator", rows)])})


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
