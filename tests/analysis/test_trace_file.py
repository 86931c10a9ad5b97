import codecs
import lzma
import os
import random
import shutil

import msgspec
import pytest

from hpu_tp.analysis import events as ev
from hpu_tp.analysis import trace_file
from hpu_tp.analysis.explain import explain
from hpu_tp.analysis.trace_file import load_traces, save_trace
from hpu_tp.checks.analyze import failures
from hpu_tp.errors import InputError
from tests.recording import SAVED_TRACE

ORIGINAL = SAVED_TRACE / "rank-0.jsonl"


def load_trace(path):
    [trace] = load_traces(path)
    return trace


def edited(tmp_path, edit):
    path = tmp_path / "edited.jsonl"
    path.write_bytes(edit(ORIGINAL.read_bytes()))
    return path


@pytest.mark.parametrize("version", range(1, ev.VERSION + 1))
def test_each_version_opens_whole(version):
    folder = SAVED_TRACE.with_name(f"version-{version}")
    traces = load_traces(folder)
    assert (traces[0].version, len(traces[0].events)) == (
        version,
        (folder / "rank-0.jsonl").read_text().count("\n") - 1,
    )
    report = explain(traces, 2**20).report
    assert [(site.line, site.verdict) for site in report.sites] == [(20, "drop"), (25, "isolate"), (37, "keep")]
    assert (report.ranks, report.steps, report.launches.now, report.launches.advised) == (2, 4, 23, 11)


def test_the_samplers_warm_up_in_a_version_1_trace_gives_no_false_pass(tmp_path):
    """vllm-gaudi at TP 2, whose sampler warms up for 24 steps. The emulator counts 24 launches in its decode step."""
    packed = SAVED_TRACE.with_name("vllm-version-1.jsonl.xz").read_bytes()
    report = explain([load_trace(edited(tmp_path, lambda _: lzma.decompress(packed)))], 2**20).report
    assert (failures(report, 5), failures(report, 24)) == (["24 launches per step exceed --max-launches 5"], [])


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: codecs.BOM_UTF8 + text.replace(b"\n", b"\r\n"),
        lambda text: text.rstrip(),
        lambda text: text + b"\n\n",
        lambda text: text + b'["compute","ad',
    ],
    ids=["BOM and CRLF", "no last newline", "blank lines", "killed while writing"],
)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, edit):
    assert load_trace(edited(tmp_path, edit)) == load_trace(ORIGINAL)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda text: b"", "is not an hpu_tp trace"),
        (lambda text: b"\x80\x04\x95pickle\xff", "is not an hpu_tp trace"),
        (lambda text: b'{"traceEvents": []}', "is not an hpu_tp trace"),
        (lambda text: text.replace(b'"version":1', b'"version":3', 1), "has trace format 3.*upgrade"),
        (lambda text: text.replace(b'"world_size":2', b'"world_size":0', 1), "is damaged"),
        (lambda text: text[:-4], "is damaged"),
        (lambda text: text.removesuffix(b'["end"]\n'), "is cut short"),
        (lambda text: text.replace(b'["mark",', b'["mork",'), "is damaged"),
        (lambda text: text.replace(b'["mark",', b'["mark",999'), "is damaged"),
        (lambda text: text.replace(b"layers", b"\xff"), "is damaged"),
        (lambda text: text + b'["end",' + b"[" * 100_000 + b"\n", "is damaged"),
        (lambda text: text.replace(b'"events":', b'"events":9999999', 1), "over the limit"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, edit, words):
    with pytest.raises(InputError, match=rf"edited\.jsonl .*{words}"):
        load_trace(edited(tmp_path, edit))


def test_a_huge_file_is_refused_unread(tmp_path):
    path = edited(tmp_path, lambda text: text)
    os.truncate(path, trace_file.MAX_BYTES + 1)
    with pytest.raises(InputError, match="over the limit"):
        load_trace(path)


def test_changed_digits_and_swapped_lines_give_a_report_or_a_refusal(tmp_path):
    chance, refused = random.Random(0), 0
    header, *events = ORIGINAL.read_bytes().splitlines(keepends=True)
    for _ in range(150):
        lines, (one, other) = list(events), chance.sample(range(len(events)), 2)
        lines[one], lines[other] = lines[other].replace(b"1", b"%d" % chance.randrange(1, 10), 1), lines[one]
        try:
            explain([load_trace(edited(tmp_path, lambda _, lines=lines: b"".join([header, *lines])))], 2**20)
        except InputError:
            refused += 1
    assert refused == 101


def test_a_folder_gives_its_last_run(tmp_path):
    trace = load_trace(ORIGINAL)
    for started, size in ((1, 11), (2, 2)):
        for rank in range(size):
            save_trace(msgspec.structs.replace(trace, rank=rank, world_size=size), tmp_path, started)
        assert [loaded.rank for loaded in load_traces(tmp_path)] == list(range(size))
    single = save_trace(msgspec.structs.replace(trace, world_size=1), tmp_path / "single", started=3)
    shutil.move(single, tmp_path / "process-77.jsonl")
    assert [loaded.world_size for loaded in load_traces(tmp_path)] == [1]


def test_an_empty_folder_and_mixed_runs_are_refused(tmp_path):
    with pytest.raises(InputError, match="holds no trace"):
        load_traces(tmp_path)
    trace = load_trace(ORIGINAL)
    save_trace(trace, tmp_path, started=2)
    save_trace(msgspec.structs.replace(trace, rank=1, world_size=4), tmp_path, started=1)
    with pytest.raises(InputError, match="different runs"):
        load_traces(tmp_path)
