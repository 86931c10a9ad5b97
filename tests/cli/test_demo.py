import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import types

import psutil
import pytest

from hpu_tp.checks import reference
from tests import manual
from tests.models.tiny import TINY, greedy_logits

MANUAL = manual.page("performance") + manual.section("python", "The built-in runner")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "[red]tiny"
    reference.write_random_checkpoint(path, **TINY)
    return path


def documented(option):
    return shlex.split(re.search(rf"^hpu-tp (demo .*{option}.*)$", MANUAL, re.MULTILINE)[1])


def test_the_whole_depth_saves_launches_and_keeps_the_answers(tmp_path):
    command = [sys.executable, "-m", "hpu_tp", *documented("--layers 62")]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    variants = json.loads((tmp_path / "demo.json").read_text())["variants"]
    counts = {name: (row["launches_per_step"], row["collectives_per_step"]) for name, row in variants.items()}
    assert counts == {
        "fork": (564, 250),
        "unguarded": (252, 126),
        "safe_fused": (378, 188),
        "safe_adaptive": (254, 126),
        "auto_adaptive": (128, 126),
    }
    for name, (launches, collectives) in counts.items():
        assert 0 < variants[name]["max_abs_error"] < 1e-4
        assert variants[name]["tokens_equal"]
        assert re.search(rf"{name} .* {launches} .* {collectives} .* equal +ok", done.stdout)
        assert re.search(rf"\| `{name}` .*\| {launches} \| {collectives} \|", MANUAL)
    assert "counted on the emulator" in done.stdout
    assert "[##########] Decoding: 5/5" in done.stderr


def test_a_given_model_on_plain_gloo(run, folder, monkeypatch, tmp_path):
    monkeypatch.setenv("HPU_TP_QK_NORM", " Split")
    monkeypatch.setenv("COLUMNS", "300")
    arguments = [folder if word == "DIR" else word for word in documented("--no-bridge")]
    status, out, _ = run(*arguments, "--json", "demo.json")
    result = json.loads((tmp_path / "demo.json").read_text())
    assert status == 0
    assert (result["backend"], result["dtype"], result["expert_parallel"]) == ("gloo", "bfloat16", True)
    assert [result["variants"][name]["collectives_per_step"] for name in ("safe_split", "auto_split")] == [
        4 * 2 + 2
    ] * 2
    assert result["variants"]["auto_split"]["launches_per_step"] is None
    assert "[red]tiny" in out
    assert "no launches to count" in out


def test_different_answers_exit_with_status_1(run, folder, monkeypatch):
    logits = reference.Reference.logits
    monkeypatch.setattr(reference.Reference, "logits", lambda *args: logits(*args) + 2e-4)
    status, out, _ = run("demo", "--model", folder, "--tp", 1, "--no-bridge")
    assert status == 1
    assert out.count("FAILED") == 5
    assert max(map(len, out.splitlines())) <= 100


def test_without_a_reference_it_needs_no_transformers(run, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    status, out, err = run("demo", "--model", folder, "--tp", 1, "--no-reference", "--no-bridge")
    assert status == 0, err
    assert "every variant match fork" in out


def test_the_manuals_script(run, folder, tmp_path):
    (tmp_path / "generate.py").write_text(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1])
    command = shlex.split(re.search(r"^hpu-tp (run .*)$", MANUAL, re.MULTILINE)[1])
    command = [sys.executable, "-m", "hpu_tp", *(folder if word == "DIR" else word for word in command)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    model = reference.random_model(**TINY)
    assert done.returncode == 0, done.stderr
    assert str(greedy_logits(model, [[5, 17, 3], [42]], 8).argmax(dim=-1).tolist()) in done.stdout


@pytest.mark.parametrize("command", ["verify --emulate", "tune --emulate"])
def test_termination_while_no_ranks_run_leaves_no_folder(run, monkeypatch, tmp_path, command):
    def terminate(workload, env):
        assert list(tmp_path.glob("hpu-tp-*"))
        assert signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL, "the signal would end the tests"
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("hpu_tp.checks.verify.minimax.MiniMaxWorkload.job", terminate)
    assert (run(*command.split())[0], list(tmp_path.glob("hpu-tp-*"))) == (143, [])


def assert_refused(outcome, message):
    status, out, err = outcome
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--tp 3", "TP size 3 does not divide"),
        ("--tp 0", "TP size 0 does not divide"),
        ("--tp 24 --expert-parallel", "use fewer ranks"),
        ("--layers 0", "--layers 0 is not valid"),
        ("--model absent", "absent is not a folder"),
        ("--model .", "config.json"),
        ("--model DIR --layers 4", "use 1 to 3"),
        ("--json absent/demo.json", "cannot write"),
    ],
)
def test_bad_arguments(run, folder, arguments, message):
    assert_refused(run("demo", *(folder if word == "DIR" else word for word in arguments.split())), message)


def test_a_truncated_checkpoint_and_another_architecture(run, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])
    assert_refused(run("demo", "--model", copy), "truncated")
    (copy / "config.json").write_text('{"model_type": "llama"}')
    assert_refused(run("demo", "--model", copy), "'llama'")


@pytest.mark.parametrize("command", ["demo", "verify --emulate"])
def test_a_model_too_large_for_the_host(run, folder, monkeypatch, command):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=1000))
    assert_refused(run(*command.split(), "--model", folder), "run fewer --layers")


def test_transformers_missing_or_too_old(run, monkeypatch):
    old = types.SimpleNamespace(__version__="4.51.0", logging=sys.modules["transformers"].logging)
    monkeypatch.setitem(sys.modules, "transformers", old)
    assert_refused(run("demo"), "transformers 4.51.0 is too old")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert_refused(run("demo"), "hpu-tp[demo]")
