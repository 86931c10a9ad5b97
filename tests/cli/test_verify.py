"""`hpu-tp verify`, `hpu-tp tune` and the nightly scripts, as docs/tools.md uses them."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import venv
from pathlib import Path
from xml.etree import ElementTree

import pytest

from hpu_tp import emulator
from hpu_tp.plans.plan_file import load_plan
from tests import manual
from tests.checks.waiting import wait_for

ROOT = Path(__file__).parents[2]
COMMANDS = re.findall(r"^hpu-tp.*?(?= *#|$)", manual.section("tools", "verify and tune"), re.M)

# It reports as a Communicator would, without the seconds that importing torch takes.
STAND_IN = """
import os, subprocess, sys, time
from hpu_tp.plans import fit, plan_file, trial as t
folder, mode = os.environ[t.TRIAL_VARIABLE], os.environ["HPU_TP_MODE"]
trial = t.read_trial(folder)
error = trial.corruption.size if trial.corruption else 0
early_error = 0 if error and trial.corruption.site == t.REPLAY else error
bold = mode == "auto" and not trial.dry_run and (not trial.plan or plan_file.load_plan(trial.plan).replays)
def join(mode, replayed=(t.Replayed(), t.Replayed()), sites=()):
    facts = dict(bridge=None, bridge_mode="compile", flags={}, world_size=2, qk_norm="split", settings={})
    stack = plan_file.PlanStack(**facts)
    for rank, step in enumerate(replayed):
        t.write_observation(folder, rank, t.Joined(stack, "2 ranks", mode))
        if bold and step:
            t.write_observation(folder, rank, step)
    for site in sites:
        t.write_observation(folder, 0, t.Judged(fit.SiteCall(site, "", (), "float32", (2,)), "drop", "clean-operand"))
"""


def documented(start, *options):
    """The manual's command, with options that make it small."""
    _, command, *rest = shlex.split(next(command for command in COMMANDS if command.startswith(start)))
    return [command, *options, *rest]


def failures_in(path):
    return {case.get("name"): case.findtext("failure") for case in ElementTree.parse(path).iter("testcase")}


def test_from_tune_to_a_nightly_soak_where_the_bridge_is_installed(run, tmp_path):
    status, out, _ = run(*documented("hpu-tp tune --plan", "--emulate", "--layers", "1", "--repeats", "2"))
    assert status == 0
    assert "ok      the output can show a fault" in out
    assert "ok      mode off agrees with unsharded maths" in out
    plan = load_plan("plan.json")
    # The embedding was written in place, o_proj is fresh, the MoE's result is a view, and no graph holds the logits.
    assert [site.verdict for site in plan.sites.values()] == ["isolate", "drop", "isolate", "isolate"]
    assert [model.split()[0] for model in plan.models] == ["MiniMaxM2"]
    assert plan.verification.miss_chance == 0.64

    shutil.copytree(emulator.FACE, tmp_path / "site-packages")
    exported = dict(word.split("=", 1) for word in shlex.split(out.rpartition("export ")[2]))
    env = {**os.environ, **exported, "PYTHON": sys.executable, "PYTHONPATH": str(tmp_path / "site-packages")}
    options = ["--layers", "1", "--soak", "60", "--no-off", "--no-reference"]
    soak = subprocess.run([ROOT / "scripts/hang", *options], env=env, capture_output=True, text=True, timeout=240)
    assert soak.returncode == 0, soak.stdout + soak.stderr
    assert "4 of the 4 breaks that it removes were exercised" in soak.stdout
    assert "[##########] Running mode auto with the plan: 6/6" in soak.stderr
    assert {"the plan fits": None, "memory stays flat over 60 steps": None}.items() <= failures_in("hang.xml").items()


def test_a_faulty_site_in_the_users_script_fails_verify(run, monkeypatch):
    shutil.copy(ROOT / "tests/checks/small_program.py", "program.py")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tools/emulated_runner"), prepend=":")
    monkeypatch.setenv("HPU_EMULATOR_FAULTS", "wrong=1")
    status, out, _ = run(*documented("hpu-tp verify --mode", "--emulate", "--no-off"))
    assert status == 1
    assert "FAILED  mode auto matches mode safe: run 1 of 3: result.npy: 1 of 8 values differ" in out


@pytest.mark.parametrize(
    ("body", "options", "status", "told"),
    [
        ("join(mode); print(1.5 + error, os.environ.get('MASTER_PORT'))", [], 0, "bit for bit, with 1 steps replayed"),
        ("join(mode); print('[red]', 1.5 + error + bold)", [], 1, "('[red] 1.5') has 2.5 in place of 1.5"),
        ("join(mode); print(1 + error); sys.exit(bold and '\\x1b boom')", [], 1, "status 1: ? boom"),
        ("join(mode); print(1 + error); bold and subprocess.run(['sleep', '99'])", ["--timeout", 8], 1, "it hung"),
        ("join(mode); bold or open('o', 'w').write(str(error))", ["--output", "o"], 1, "it did not write o"),
        ("join(mode); print(1 + early_error)", [], 1, "FAILED  the output can show a fault in replay"),
        ("join(mode); print('done')", [], 1, "FAILED  the output can show a fault: it did not change"),
        ("join(mode); print(float('nan') + error)", [], 1, "FAILED  the output can show a fault"),
        ("join(mode); print(round(7.2 + error))", [], 1, "such as log-probabilities in place of tokens"),
        ("join(mode); print('right'); assert not error", [], 0, "ok      the output can show a fault"),
        ("join(mode); print('right'); assert not trial.corruption", [], 1, "FAILED  the output can show a fault"),
        ("join(mode, [t.Replayed(), None]); print(1 + error)", [], 1, "removed no break and replayed no step"),
        ("join(mode, [t.Replayed('a weight moved')]); print(1 + error)", [], 1, "replay failed: a weight moved"),
        ("sys.exit('boom')", [], 1, "fails in mode off, before any break is removed"),
        ("print(1)", [], 2, "made no hpu_tp.Communicator"),
        ("join('safe'); print(1)", [], 2, "sets mode safe itself"),
        ("join(mode)", [], 2, "no output to compare"),
    ],
)
def test_any_command_is_judged_by_how_it_ends_and_what_it_gives(run, monkeypatch, body, options, status, told):
    monkeypatch.setenv("HPU_TP_QK_NORM", "split")
    body += "\nassert 'RANK' not in os.environ"
    arguments = ["--mode", "auto", "--repeats", 1, "--junit", "j.xml", *options, "--", sys.executable, "-c"]
    actual, out, err = run("verify", *arguments, STAND_IN + body)
    assert (actual, told in out + err) == (status, True), out + err
    assert any(failures_in("j.xml").values()) == bool(status)


def test_auto_is_skipped_where_it_changes_nothing_and_was_not_asked_for(run):
    program = STAND_IN + "join(mode, [None]); print(1 + error)"
    status, out, _ = run("verify", "--no-off", "--repeats", 1, "--junit", "j.xml", "--", sys.executable, "-c", program)
    assert (status, "ok      mode safe matches its" in out, "skipped mode auto matches" in out) == (0, True, True)
    assert len(list(ElementTree.parse("j.xml").iter("skipped"))) == 1


@pytest.mark.parametrize(
    ("body", "status", "told", "replays"),
    [
        ("join(mode); print(1 + error)", 0, "Replay is approved", True),
        ("join(mode); print(1 + error + bold)", 0, "Replay stays off: with replay, line 1 ('1') has 2", False),
        ("join(mode); print(1 + early_error)", 0, "Replay stays off: the output did not change when each", False),
        ("join(mode, [None]); print(1 + error)", 2, "no breaks to remove and replays no step", None),
        ("join(mode); print('done')", 1, "no plan was written", None),
        ("join(mode, sites=['a.py:1'] * trial.dry_run); print(1 + error)", 1, "a.py:1 kept its break or was not", None),
    ],
)
def test_tune_approves_only_what_it_saw_at_work(run, monkeypatch, tmp_path, body, status, told, replays):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    Path("torchrun").write_text(f"#!{sys.executable}\n{STAND_IN}{body}")
    Path("torchrun").chmod(0o755)
    actual, out, err = run(*documented("hpu-tp tune -- ", "--no-off", "--repeats", "1"))
    assert (actual, told in out + err) == (status, True), out + err
    assert [load_plan(path).replays for path in tmp_path.glob("plan.json")] == [replays] * (replays is not None)


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ("verify --repeats 0", "--repeats 0 is not valid"),
        ("verify --timeout nan", "--timeout nan is not valid"),
        ("verify --nproc 1", "no collectives"),
        ("verify --plan gone.json", "cannot read the plan"),
        ("verify --plan p --mode safe", "a plan is for mode auto"),
        ("verify --vllm m", "put scripts/emulate-vllm before"),
        ("verify --vllm m --emulate", "put scripts/emulate-vllm before"),
        ("verify --vllm m --tp 4", "give vLLM its --tensor-parallel-size"),
        ("verify --vllm m --dtype bfloat16", "give vLLM's own options after --"),
        ("tune --vllm --enforce-eager", "--vllm needs a model"),
        ("tune --vllm ./gone", "there is no model at ./gone"),
        ("verify --output x", "give that command after --"),
        ("verify --layers 2 -- true", "--layers is for the built-in workload"),
        ("verify -- no-such-program", "cannot find the command"),
        ("verify --junit gone/j.xml", "cannot write"),
        ("verify", "pass --emulate"),
        ("verify --soak 10 -- true", "--soak is for the built-in workload"),
        ("tune --plan .", "cannot write"),
        ("tune --probe gone.json", "cannot read the probe"),
        ("tune --output plan.json -- true", "would overwrite"),
        ("tune --probe plan.json", "would overwrite"),
        ("verify --plan plan.json --junit plan.json", "would overwrite"),
        ("verify --junit program.py -- program.py", "would overwrite"),
    ],
)
def test_bad_usage_gets_one_line(run, arguments, told):
    status, out, err = run(*arguments.split())
    assert (status, out, err.count("\n"), told in err) == (2, "", 1, True)


@pytest.mark.parametrize("command", ["hpu-tp verify", "hpu-tp tune", "scripts/accuracy"])
def test_a_killed_command_leaves_no_folder(tmp_path, command):
    (scratch := tmp_path / "scratch").mkdir()
    shutil.copytree(emulator.FACE, tmp_path / "site-packages")
    env = {**os.environ, "TMPDIR": str(scratch), "PYTHON": sys.executable, "PYTHONPATH": f"{tmp_path}/site-packages"}
    start = [ROOT / command] if "/" in command else [sys.executable, "-m", "hpu_tp", command.split()[1]]
    with subprocess.Popen([*start, "--", "sh", "-c", "touch began; sleep 600"], cwd=tmp_path, env=env) as process:
        try:
            wait_for((tmp_path / "began").exists)
            assert list(scratch.iterdir())
        finally:
            process.kill()
    wait_for(lambda: not list(scratch.iterdir()))


def test_junit_does_not_replace_the_plan_that_a_variable_names(run, monkeypatch):
    Path("plan.json").write_text("hours of work")
    monkeypatch.setenv("HPU_TP_PLAN", "plan.json")
    status, _, err = run("verify", "--junit", "plan.json")
    assert (status, "would overwrite" in err, Path("plan.json").read_text()) == (2, True, "hours of work")


def test_a_commands_keys_stay_out_of_its_plan_and_report(run):
    Path("serve").write_text(STAND_IN + "join(mode); print(1 + error)")
    command = [sys.executable, "serve", "--hf-token", "hf_secret", "--api_key=secret", "--seed", "1"]
    status, out, _ = run("tune", "--no-off", "--repeats", 1, "--", *command)
    assert (status, "secret" in out + Path("plan.json").read_text()) == (0, False)
    assert load_plan("plan.json").verification.workload.endswith("serve --seed 1")


def test_tune_does_not_replace_a_special_file(run):
    os.mkfifo("pipe")
    status, _, err = run("tune", "--plan", "pipe")
    assert (status, "not an ordinary file" in err) == (2, True)


def test_a_script_does_not_take_the_current_folder_for_an_install(tmp_path):
    for module in ("site/habana_frameworks/__init__.py", "hpu_tp/cli/app.py"):
        (tmp_path / module).parent.mkdir(parents=True)
        (tmp_path / module).touch()
    venv.create(tmp_path / "bare")
    env = {**os.environ, "PYTHON": "bare/bin/python", "PYTHONPATH": str(tmp_path / "site")}
    ended = subprocess.run([ROOT / "scripts/accuracy"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (ended.returncode, "has Intel's bridge but not hpu_tp" in ended.stderr) == (2, True)


@pytest.mark.parametrize("script", ["accuracy", "hang"])
def test_without_the_bridge_a_script_uses_the_emulator_and_passes_on_the_status(tmp_path, script):
    (scripts := tmp_path / "scripts").mkdir()
    for name in (script, "_python"):
        shutil.copy(ROOT / "scripts" / name, scripts)
    (scripts / "_venv").write_text(f"VENV={shlex.quote(sys.prefix)}")
    (tmp_path / f"{script}.xml").write_text("last night's")
    env = {**os.environ, "PYTHON": sys.executable}
    ended = subprocess.run([scripts / script, "--layers", "0"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (ended.returncode, "runs on the emulator" in ended.stderr) == (2, True)
    assert "--layers 0 is not valid" in failures_in(tmp_path / f"{script}.xml")["verify runs to its end"]


@pytest.mark.parametrize(
    ("wire", "error", "status", "told"),
    [
        ("bf16", 2**-8, 0, "with bf16 on the wire, agrees with mode off: relative error 3.9e-03 (limit 0.03)"),
        ("bf16", 2**-4, 1, "beyond the tolerance of 0.03"),
        ("native", 2**-8, 1, "FAILED  mode auto matches mode off"),
    ],
)
def test_verify_holds_the_bf16_wire_to_a_tolerance(run, monkeypatch, wire, error, status, told):
    monkeypatch.setenv("HPU_TP_WIRE", wire)
    program = STAND_IN + f"join(mode); print(error + (1.0 if mode == 'off' else {1 + error}))"
    actual, out, _ = run("verify", "--mode", "auto", "--repeats", 1, "--", sys.executable, "-c", program)
    assert (actual, told in out) == (status, True), out
