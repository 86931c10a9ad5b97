import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from hpu_tp.cli.app import main
from tests import manual
from tests.recording import EXAMPLES, SAVED_TRACE

HANGS = """\
import habana_frameworks.torch, torch, torch.distributed as dist
dist.init_process_group("hccl")
x = torch.ones(4).to("hpu") * 2
work = dist.all_reduce(x, async_op=True)
dist.barrier() if dist.get_rank() else x.cpu()
"""
LEAVES_ABRUPTLY = """\
import os, sys, torch
from habana_frameworks.torch.core import mark_step
print("given", sys.argv[1:])
x = torch.ones(4).to("hpu") * 2
mark_step()
os._exit(0)
"""


@pytest.fixture
def analyze(monkeypatch, capfd, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["hpu-tp", "analyze", *map(str, args)])
        with pytest.raises(SystemExit) as ending:
            main()
        out, err = capfd.readouterr()
        written = tmp_path / "report.json"
        report = json.loads(written.read_text()) if written.exists() else None
        return SimpleNamespace(status=ending.value.code or 0, out=out, err=err, report=report)

    return run


def script(tmp_path, text):
    (tmp_path / "my script.py").write_text(text)
    return "my script.py"


def test_the_example_and_its_saved_trace_give_the_same_report(analyze, tmp_path):
    example = EXAMPLES / "stock_layers.py"
    outputs = ["--json", "report.json", "--html", "report.html", "--perfetto", "timeline.json"]
    live = analyze("--emulate", "--nproc", 2, *outputs, "--save-trace", "traces", example)
    assert live.status == 0, live.err
    assert [(site["file"], site["line"], site["verdict"], site["rule"]) for site in live.report["sites"]] == [
        (str(example), 20, "drop", "clean-operand"),
        (str(example), 25, "isolate", "view-operand"),
        (str(example), 37, "keep", "not-a-guard"),
    ]
    assert live.report["findings"] == []
    assert "Launches per step: 23 now, 11 with the advice, floor 9\nLaunches are predicted from the trace" in live.out
    assert "is an estimate: 0.12 to 1.86 ms" in live.out
    assert "<svg" in (tmp_path / "report.html").read_text()
    assert json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    assert sorted(file.name for file in (tmp_path / "traces").iterdir()) == ["rank-0.jsonl", "rank-1.jsonl"]
    assert analyze("--json", "report.json", "traces").report == live.report
    sample = manual.section("tools", "analyze").split("```text\n")[1].partition("```")[0]
    assert set(sample.splitlines()) <= {line.rstrip() for line in live.out.splitlines()}


def test_a_script_that_hangs_gets_its_report(analyze, tmp_path):
    done = analyze("--emulate", "--nproc", 2, "--timeout", 2, "--json", "report.json", script(tmp_path, HANGS))
    assert done.status == 1
    assert ("unflushed-collective", 4, [1]) in [(f["rule"], f["line"], f["ranks"]) for f in done.report["findings"]]
    assert "unflushed-collective" in done.out
    assert "no progress" in done.report["diagnosis"]


def test_one_rank_that_leaves_by_os_exit_gets_its_own_arguments(analyze, tmp_path):
    done = analyze("--emulate", "--json", "report.json", script(tmp_path, LEAVES_ABRUPTLY), "--json", "a b")
    assert (done.status, done.report["unfinished_ranks"], done.report["launches"]["now"]) == (0, [], 1)
    assert [(site["line"], site["verdict"]) for site in done.report["sites"]] == [(5, "keep")]
    assert "given ['--json', 'a b']" in done.out


@pytest.mark.parametrize(
    ("text", "options", "status", "words"),
    [
        ("pass", [], 0, "no work on the hpu device"),
        ("pass", ["--max-launches", 5], 1, "nothing to check"),
        ("raise SystemExit(3)", [], 1, "status 3"),
        ("1 / 0", [], 1, "ZeroDivisionError"),
    ],
)
def test_a_script_with_no_device_work(analyze, tmp_path, text, options, status, words):
    outputs = ["--json", "report.json", "--html", "report.html", "--perfetto", "timeline.json"]
    done = analyze("--emulate", *outputs, *options, script(tmp_path, text))
    assert (done.status, done.report["sites"], done.report["findings"]) == (status, [], [])
    assert words in done.out + done.err


@pytest.mark.parametrize(("limit", "status"), [(23, 0), (22, 1)])
def test_max_launches_is_a_gate_before_or_after_the_trace(analyze, limit, status):
    assert analyze("--max-launches", limit, SAVED_TRACE).status == status
    done = analyze("--json", "report.json", SAVED_TRACE / "rank-1.jsonl", "--max-launches", limit)
    assert (done.status, done.report["ranks"]) == (status, 1)
    assert "1 of 2 ranks traced" in done.out
    assert ("23 launches per step exceed --max-launches 22" in done.err) == bool(status)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--emulate", "absent.py"], "no file or folder absent.py"),
        (["my script.py"], "pass --emulate"),
        (["--emulate", "--nproc", 0, "my script.py"], "cannot start 0 ranks"),
        (["--emulate", "--max-launches", -1, "my script.py"], "use 0 or more"),
        (["--emulate", "--json", "absent/report.json", "my script.py"], "cannot write"),
        (["--emulate", "--html", ".", "my script.py"], "cannot write"),
        (["--emulate", "--perfetto", "my script.py", "my script.py"], "would overwrite"),
        (["--emulate", "--json", "out", "--html", "out", "my script.py"], "would overwrite"),
        (["--emulate", "--json", "notes.txt", "my script.py", "notes.txt"], "would overwrite"),
        (["--emulate", "--save-trace", "my script.py", "my script.py"], "cannot keep traces"),
        (["--json", "saved/rank-1.jsonl", "saved"], "would overwrite"),
        (["--save-trace", "again", "saved"], "a saved trace already"),
        (["saved/rank-0.jsonl", "saved/rank-1.jsonl"], "unexpected argument"),
        (["notes.txt"], "notes.txt is not an hpu_tp trace"),
        (["."], "holds no trace"),
    ],
)
def test_bad_input_is_refused_in_one_line_before_anything_runs(analyze, tmp_path, args, words):
    script(tmp_path, "print('ran')")
    shutil.copytree(SAVED_TRACE, tmp_path / "saved")
    (tmp_path / "notes.txt").write_text("print('ran')")
    done = analyze(*args)
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert words in done.err


def test_a_saved_trace_needs_neither_torch_nor_the_emulator():
    code = "import sys; sys.modules['torch'] = None; from hpu_tp.cli.app import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "analyze", SAVED_TRACE], capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("line", [b'["free",1]\n', b'["free",1]'], ids=["many events", "one line"])
def test_a_trace_past_a_limit_is_refused_in_one_line_under_a_memory_cap(tmp_path, line):
    header = (SAVED_TRACE / "rank-0.jsonl").read_bytes().partition(b"\n")[0]
    (tmp_path / "rank-0.jsonl").write_bytes(header + b"\n" + line * 5_000_001)
    cap = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2**27, 2**27))"
    code = f"{cap}; from hpu_tp.cli.app import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "analyze", tmp_path], capture_output=True, timeout=120)
    (tmp_path / "rank-0.jsonl").unlink()
    assert (done.returncode, done.stdout, done.stderr.count(b"\n")) == (2, b"", 1)
    assert b"over the limit" in done.stderr
