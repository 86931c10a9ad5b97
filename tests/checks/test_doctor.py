import json
import os
import re
import signal
import subprocess
import sys

import pytest

from hpu_tp.bridge import State
from hpu_tp.checks.doctor.checkup import examine
from hpu_tp.checks.doctor.flags import conflicting_flags, fatal_flags, slow_flags, unreadable_flags
from hpu_tp.checks.doctor.host import host_findings
from hpu_tp.checks.doctor.loading import LoadedBridge
from hpu_tp.checks.doctor.script import late_flags
from hpu_tp.checks.doctor.vllm import vllm_findings
from hpu_tp.checks.vllm_engine import EngineChoice
from hpu_tp.errors import InputError
from hpu_tp.settings import Settings
from tests import manual
from tests.checks.waiting import wait_for
from tests.commands import ROOT

MODE, COLLECTIVES, SFG = "PT_HPU_LAZY_MODE", "PT_HPU_ENABLE_LAZY_COLLECTIVES", "PT_HPU_ENABLE_SFG"


def doctor(*args, **env):
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("PT_", "HPU_TP_", "VLLM_"))}
    command = [sys.executable, "-m", "hpu_tp", "doctor", *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, env=clean | env)


def summary(findings):
    return [(finding.severity, finding.rule) for finding in findings if not finding.rule.startswith("cpu-")]


def test_a_healthy_emulator(tmp_path):
    env = {"HPU_TP_MODE": " Auto\r", "PT_HPU_OTHER": "[red]x[/]", "PT_HPU_NOT_UTF8": os.fsdecode(b"1\xa0")}
    result = doctor("--emulate", "--json", tmp_path / "report.json", **env)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (result.returncode, report["ok"]) == (0, True)
    assert {finding["rule"] for finding in report["findings"]} - {"cpu-governor", "cpu-quota"} == {"no-plan"}
    assert (report["settings"]["mode"], report["bridge"]["state"]) == ("auto", "lazy with lazy collectives")
    assert report["versions"]["torch"].startswith("2.")
    assert "lazy with lazy collectives (the emulator)" in result.stdout
    assert report["flags"]["PT_HPU_NOT_UTF8"] == r"'1\udca0'"
    assert "[red]x[/]" in result.stdout


def test_a_script_that_sets_a_flag_too_late_is_a_problem(tmp_path):
    (tmp_path / "serve.py").write_text(f"import os, habana_frameworks.torch\nos.environ['{COLLECTIVES}'] = 'true'\n")
    result = doctor("--emulate", tmp_path / "serve.py")
    assert result.returncode == 1
    assert f"serve.py:2 sets {COLLECTIVES}, but the import of habana_frameworks.torch on line 1" in result.stdout
    assert "remedy: Move it above line 1, or export it." in result.stdout


def test_a_killed_doctor_leaves_nothing_behind(tmp_path):
    (scratch := tmp_path / "tmp").mkdir()
    (tmp_path / "habana_frameworks").mkdir()
    (tmp_path / "torch.py").write_text("import pathlib, time; pathlib.Path('loading').touch(); time.sleep(600)")
    env = os.environ | {"TMPDIR": str(scratch), "PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-m", "hpu_tp", "doctor"]
    with subprocess.Popen(command, env=env, cwd=tmp_path, start_new_session=True) as process:
        try:
            wait_for((tmp_path / "loading").exists)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    assert not list(scratch.iterdir())


def test_the_page_explains_every_rule():
    source = "".join(path.read_text() for path in (ROOT / "hpu_tp/checks/doctor").glob("*.py"))
    rules = set(re.findall(r'"([a-z]+(?:-[a-z0-9]+)+)"', source)) - set(examine(emulate=False, environ={}).versions)
    assert "plugin-dropped" in rules
    assert rules <= set(re.findall(r"`([\w-]+)`", manual.section("tools", "doctor")))


def test_no_bridge_is_only_a_note():
    checkup = examine(emulate=False, environ={})
    assert (checkup.ok, summary(checkup.findings)) == (True, [("note", "no-bridge")])


def test_a_bridge_that_aborts_is_reported_with_the_flag_at_fault(tmp_path):
    (tmp_path / "habana_frameworks").mkdir()
    (tmp_path / "torch.py").write_text("import os; os.write(2, b'could not be converted'); os._exit(134)")
    checkup = examine(emulate=False, environ={"PYTHONPATH": str(tmp_path), COLLECTIVES: "yes"})
    assert summary(checkup.findings) == [("problem", "unreadable-flag"), ("problem", "bridge-broken")]
    assert checkup.findings[1].reason.endswith("could not be converted")


@pytest.mark.parametrize(("args", "env"), [((), {"HPU_TP_MOED": "off"}), (("--json", "."), {}), (("none.py",), {})])
def test_bad_input_exits_2(args, env):
    result = doctor(*args, **env)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        (MODE, ["0", "1"], ["", "00", "2", "true", "1\r", "1\n"]),
        (COLLECTIVES, ["", "0", "TRUE", "False"], ["yes", "on", "true\r", " 1"]),
        ("PT_HPU_MAX_ACCUM_SIZE", ["", "100", "0xFF"], ["many", "1e3"]),
    ],
)
def test_values_are_judged_as_the_bridge_parses_them(name, good, bad):
    assert [value for value in good + bad if list(unreadable_flags({name: value}))] == bad


@pytest.mark.parametrize(
    ("state", "env", "expected"),
    [
        (State.LAZY_COLLECTIVES, {COLLECTIVES: "1", SFG: "1"}, []),
        (State.EAGER, {MODE: "0"}, []),
        (State.EAGER, {MODE: "0", COLLECTIVES: "1", SFG: "1"}, []),
        (State.EAGER, {COLLECTIVES: "true"}, [("note", "lazy-collectives-in-eager-mode")]),
        (State.EAGER, {SFG: "1"}, [("problem", "sfg-without-lazy-collectives")]),
        (State.EAGER, {"HPU_TP_MODE": "auto"}, []),
        (State.EAGER, {MODE: "1"}, [("problem", "flag-too-late")]),
        (State.LAZY, {COLLECTIVES: "true"}, [("problem", "flag-too-late")]),
        (State.LAZY, {}, [("problem", "lazy-collectives-off")]),
        (State.LAZY, {COLLECTIVES: "0"}, [("note", "lazy-collectives-off")]),
        (State.LAZY, {COLLECTIVES: "0", "HPU_TP_MODE": "auto"}, [("note", "lazy-collectives-off")]),
        (State.LAZY_COLLECTIVES, {"PT_HPU_EMULATE_DISTRIBUTED": "1"}, [("problem", "wrong-results")]),
        (State.LAZY_COLLECTIVES, {"PT_HPU_MAX_COMPOUND_OP_SIZE": "30"}, [("note", "extra-breaks")]),
        (State.LAZY_COLLECTIVES, {"PT_HPU_USE_PT_STORE_SYNC": "1"}, [("note", "host-barriers")]),
        (State.LAZY_COLLECTIVES, {"HPU_TP_PLAN": "p.json", "HPU_TP_MODE": "safe"}, [("problem", "plan-ignored")]),
    ],
)
def test_conflicts(state, env, expected):
    conflicts = conflicting_flags(env, state, Settings.from_env(env), under_vllm_gaudi=False)
    assert summary([*conflicts, *slow_flags(env, state)]) == expected


def test_vllm_gaudi_turns_lazy_collectives_on_itself():
    (remark,) = conflicting_flags({MODE: "1"}, State.LAZY, Settings(), under_vllm_gaudi=True)
    assert (remark.severity, "workers that it spawns" in remark.reason) == ("note", True)


@pytest.mark.parametrize(
    ("lazy", "tensor_parallel", "notes"),
    [("0", "True", []), ("0", "False", []), ("1", "True", []), ("1", "False", [("note", "lazy-collectives-off")])],
)
def test_the_variables_of_intels_docker_server_pass(lazy, tensor_parallel, notes):
    """As vllm-gaudi's .cd/server and .cd/templates export them."""
    env = {MODE: lazy, COLLECTIVES: tensor_parallel, "VLLM_SKIP_WARMUP": "False", "HPU_TP_MODE": "safe"}
    eager_only = {"PT_ENABLE_INT64_SUPPORT": "0", "PT_HPU_ENABLE_EAGER_CACHE": "true"} if lazy == "0" else {}
    checkup = examine(emulate=True, environ=env | eager_only)
    assert (checkup.ok, summary(checkup.findings)) == (True, notes)


@pytest.mark.parametrize(
    ("name", "costly", "fine", "in_lazy_mode"),
    [
        ("PT_HPU_ENABLE_ALLREDUCE_GRAPH_SPLIT", ["0", "False", "off", "n"], ["1", "on"], False),
        ("VLLM_HPU_FORCE_CHANNEL_FP8", ["false", "0", "yes", "", "true\n"], ["1", "True"], True),
        ("VLLM_PROFILER_ENABLED", ["true", "full"], ["false", ""], True),
        ("HABANA_PROFILE", ["1", "profile_api"], ["0", ""], True),
        ("HPU_FUSED_MOE", ["0", "true", "1\r"], ["1"], False),
        ("VLLM_ROW_PARALLEL_CHUNKS", ["2", "16"], ["0", "1"], False),
        ("VLLM_FULL_WARMUP", ["1", " True\r"], ["false", "yes"], False),
    ],
)
def test_costly_flags_are_read_as_their_owners_read_them(name, costly, fine, in_lazy_mode):
    assert [value for value in costly + fine if list(slow_flags({name: value}, State.EAGER))] == costly
    assert bool(list(slow_flags({name: costly[0]}, State.LAZY_COLLECTIVES))) == in_lazy_mode


@pytest.mark.parametrize(
    ("source", "env", "by_torch", "late"),
    [
        (f"os.environ['{MODE}'] = '1'\nimport habana_frameworks.torch.core as c", {}, True, 0),
        (f"import torch\nos.environ['{MODE}'] = '1'", {}, False, 0),
        (f"import torch\nos.environ['{MODE}'] = '1'", {}, True, 1),
        (f"import torch\nos.environ['{COLLECTIVES}'] = '1'", {COLLECTIVES: "true"}, True, 0),
        (f"import torch\nos.environ['{MODE}'] = '0'", {MODE: "1"}, True, 1),
        (f"from habana_frameworks import torch\ndef main():\n environ.setdefault('{MODE}', '1')", {}, False, 1),
        (f"import torch\nos.environ.update({{'{MODE}': '1'}}, {COLLECTIVES}='1')", {}, True, 2),
        ("import torch\nhpu_tp.enable_lazy_collectives()", {MODE: "1"}, True, 1),
        (f"def main():\n import torch\nos.environ['{MODE}'] = '1'\nmain()", {}, True, 0),
    ],
)
def test_late_flags(tmp_path, source, env, by_torch, late):
    (tmp_path / "s.py").write_bytes(("\ufeff" + source.replace("\n", "\r\n")).encode())
    assert len(list(late_flags(tmp_path / "s.py", env, LoadedBridge(loaded_by_torch=by_torch)))) == late


@pytest.mark.parametrize("source", [b"def (", b"\0", b"#" * 2**22, b"(" * 10_000], ids=range(4))
def test_an_unreadable_script_is_refused(tmp_path, source):
    (tmp_path / "s.py").write_bytes(source)
    with pytest.raises(InputError, match="cannot read the script"):
        list(late_flags(tmp_path / "s.py", {}, LoadedBridge()))


@pytest.mark.parametrize(
    ("env", "is_fatal"),
    [
        ({"HCCL_PRIM_COLLECTIVE_MASK": "2"}, True),
        ({"HCCL_PRIM_COLLECTIVE_MASK": "0"}, False),
        ({"VLLM_MOE_CHUNK": "256"}, True),
        ({"VLLM_MOE_CHUNK": "64,256", "VLLM_MOE_TOKEN_BOUNDARY": "8"}, True),
        ({"VLLM_MOE_CHUNK": "64,256", "VLLM_MOE_TOKEN_BOUNDARY": "8,64"}, False),
    ],
)
def test_flags_that_have_killed_servers(env, is_fatal):
    assert summary(fatal_flags(env)) == [("problem", "kills-ranks")] * is_fatal


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


GOVERNOR = f"sys/devices/system/cpu/cpu{min(os.sched_getaffinity(0))}/cpufreq/scaling_governor"
VERSION_1 = {
    "proc/self/cgroup": "3:memory:/x\n2:cpu,cpuacct:/x\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100",
}
VERSION_2 = {"proc/self/cgroup": "0::/pod/server\n", "sys/fs/cgroup/pod/server/cpu.max": "max 100000\n"}


@pytest.mark.parametrize(
    ("files", "told"),
    [
        ({}, None),
        ({GOVERNOR: "performance\n"} | VERSION_2, None),
        ({GOVERNOR: "schedutil\n"}, "The CPU governor is schedutil"),
        (VERSION_2 | {"sys/fs/cgroup/pod/cpu.max": "850000 100000\n"}, "to 8.5 CPUs"),
        (VERSION_1 | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "400"}, "to 4 CPUs"),
        (VERSION_1 | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1"}, None),
    ],
)
def test_a_slow_governor_and_a_quota_are_named(tmp_path, files, told):
    write_files(tmp_path, files)
    assert [told in finding.reason for finding in host_findings(tmp_path)] == ([True] if told else [])


@pytest.fixture
def findings_with_vllm(tmp_path, monkeypatch):
    files = {
        "vllm-0.dist-info/METADATA": "Name: vllm\nVersion: 0.26.0\n",
        "vllm_gaudi-0.dist-info/METADATA": "Name: vllm-gaudi\nVersion: 0.26.0\n",
        "vllm_gaudi-0.dist-info/entry_points.txt": "[vllm.platform_plugins]\nhpu = vllm_gaudi:register\n"
        "[vllm.general_plugins]\n02.hpu_custom_ops = vllm_gaudi:register_ops\n",
        "vllm_gaudi/__init__.py": "raise SystemExit('the doctor imported vllm_gaudi')",
        "vllm/__init__.py": "raise SystemExit('the doctor imported vllm')",
    }
    write_files(tmp_path, files)
    monkeypatch.syspath_prepend(tmp_path)
    return lambda env: list(vllm_findings(env))


@pytest.mark.parametrize(
    ("env", "why"),
    [
        ({"HPU_TP_QK_NORM": "fused"}, "neither HPU_TP_MODE nor HPU_TP_PLAN is set"),
        ({"HPU_TP_MODE": "safe", "VLLM_PLUGINS": "hpu,02.hpu_custom_ops"}, "VLLM_PLUGINS leaves it out"),
        ({"HPU_TP_MODE": "off"}, None),
        ({"HPU_TP_PLAN": "plan.json"}, None),
    ],
)
def test_an_inert_plugin_is_a_problem_beside_vllm_gaudi(findings_with_vllm, env, why):
    inert = [finding for finding in findings_with_vllm(env) if finding.rule == "plugin-inactive"]
    assert [(finding.severity, why in finding.reason) for finding in inert] == ([("problem", True)] if why else [])


@pytest.mark.parametrize(
    ("allowed", "dropped"),
    [
        ("hpu_tp", "hpu, 02.hpu_custom_ops"),
        ("", "hpu, 02.hpu_custom_ops, hpu_tp"),
        ("hpu,02.hpu_custom_ops, hpu_tp", "hpu_tp"),
    ],
)
def test_finds_plugins_that_the_allow_list_drops(findings_with_vllm, allowed, dropped):
    finding, *_ = findings_with_vllm({"HPU_TP_MODE": "safe", "VLLM_PLUGINS": allowed})
    assert finding.reason.endswith(f"leaves out {dropped}.")
    assert findings_with_vllm({"HPU_TP_MODE": "safe", "VLLM_PLUGINS": finding.remedy.split()[-1]}) == []


def test_a_vllm_that_would_find_no_device_does_not_hide_the_dropped_plugin(findings_with_vllm):
    env = {"HPU_TP_MODE": "safe", "VLLM_PLUGINS": "hpu_tp"}
    checkup = examine(emulate=False, engine=EngineChoice("model"), environ=env)
    assert summary(checkup.findings) == [("problem", "plugin-dropped"), ("note", "no-bridge")]
