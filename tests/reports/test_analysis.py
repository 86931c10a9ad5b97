import itertools
import json
import shutil

import msgspec
import pytest

from hpu_tp.analysis import events as ev
from hpu_tp.analysis.explain import explain
from hpu_tp.analysis.trace_file import load_traces
from hpu_tp.reports import analysis_html, analysis_perfetto
from tests.recording import SAVED_TRACE, printed

MARKUP = "[bold]<img src=x onerror=alert(1)>{{7*7}}[red]"
LONG_FOLDER = "/opt/" + "a_very_long_folder_name/" * 8
OVERFLOWING_TEXT = """() => [...document.querySelectorAll("svg text")].filter(text => {
    const box = text.getBBox();
    return box.x < 0 || box.x + box.width > text.ownerSVGElement.viewBox.baseVal.width;
}).length"""


def explanation(file=None, module=""):
    traces = load_traces(SAVED_TRACE)
    for trace in traces:
        for where in trace.locations()[1:]:
            where.file, where.module = file or where.file, where.module + module
    return explain(traces, 2**20)


def awkward_report():
    report = explanation(f"{LONG_FOLDER}{'模型_' * 20}{MARKUP}.py", f".{MARKUP}\x1b[2J{'wide' * 20}").report
    return msgspec.structs.replace(report, findings=report.opportunities, diagnosis=f"rank 1 died: {MARKUP}")


def test_the_table_folds_layers_and_a_keep_shows_both_accesses():
    lines = [" ".join(line.split()) for line in printed(explanation().report).splitlines()]
    assert "stock_layers.py:20 layers.* mark_step 4 4 drop" in lines
    assert "stock_layers.py:21 layers.* wait 4 4" in lines
    assert "stock_layers.py:26 layers.* view operand 4 0" in lines
    assert "examples/stock_layers.py:37 keep not-a-guard (inferred)" in lines
    assert "- mul at examples/stock_layers.py:36 in Model" in lines
    assert "- linear at examples/stock_layers.py:19 in layers.0.attention" in lines


def test_a_pipe_splits_no_file_name_or_line_number_and_names_stay_text():
    text = printed(awkward_report())
    assert f"\n{'模型_' * 20}{MARKUP}.py:21 " in text
    assert f"rank 1 died: {MARKUP}" in text
    assert f"\n{LONG_FOLDER}{'模型_' * 20}{MARKUP}.py:20  drop" in text
    assert "\x1b" not in text


def test_files_of_one_name_are_told_apart():
    traces = load_traces(SAVED_TRACE / "rank-0.jsonl")
    for where in traces[0].locations():
        where.file = f"/src/{'attention' if where.line < 23 else 'moe'}/layer.py"
    text = printed(explain(traces, 2**20).report)
    assert "\nattention/layer.py:20 " in text
    assert "\nmoe/layer.py:25 " in text


def test_the_timeline_has_one_track_per_rank_with_every_launch():
    report, ranks = explanation()
    events = json.loads(analysis_perfetto.render(ranks))["traceEvents"]
    tracks = {(event["pid"], event["tid"]): event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert list(tracks.values()) == ["rank 0", "rank 1"]
    for track, rank in zip(tracks, ranks, strict=True):
        slices = [event for event in events if event["ph"] == "X" and (event["pid"], event["tid"]) == track]
        assert sum(event["args"].get("launches", 1) for event in slices) == report.launches.whole_run == 91
        assert sum("all_reduce" in event["name"] for event in slices) == sum(
            type(event) is ev.Collective for event in rank.trace.events
        )
        assert all(0 <= one["ts"] < one["ts"] + one["dur"] <= after["ts"] for one, after in itertools.pairwise(slices))


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def open_page(browser, tmp_path_factory):
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))

    def open_page(report, title, width):
        file = tmp_path_factory.mktemp("page") / "report.html"
        file.write_text(analysis_html.render(report, title), encoding="utf-8")
        requests.clear()
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(file.as_uri(), timeout=120_000)
        assert requests == [file.as_uri()]
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(OVERFLOWING_TEXT) == 0
        return page

    return open_page


@pytest.mark.parametrize("width", [1200, 360])
def test_the_page_pictures_a_layer_before_and_after(open_page, width):
    page = open_page(explanation().report, "stock_layers.py", width)
    assert page.locator("#now, #advised, #floor").all_inner_texts() == ["23", "11", "9"]
    assert page.locator("figcaption").all_inner_texts() == ["Now: 5 launches", "With the advice: 2 launches"]
    assert [page.locator(f"#{side} .launch").count() for side in ("before", "after")] == [5, 2]
    assert page.locator("#before .ruling").all_text_contents() == ["drop", "isolate"]
    before, after = (page.locator(f"#{side} svg").bounding_box() for side in ("before", "after"))
    assert (before["y"] == after["y"]) == (width == 1200)
    assert before["width"] >= 320


@pytest.mark.parametrize("width", [1200, 360])
def test_long_names_fit_the_page_and_stay_text(open_page, width):
    page = open_page(awkward_report(), MARKUP, width)
    assert page.locator("img, script").count() == 0
    assert page.title() == f"Host costs of {MARKUP}"
    for section in ("layer", "hazards", "diagnosis", "verdicts", "breaks", "collectives"):
        assert MARKUP in page.locator(f"#{section}").text_content()
