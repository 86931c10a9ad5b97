"""The probe on the emulator: as it is, with a fault that the model knows nothing of, and with ranks that break down."""

import contextlib
import getpass
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
import torch
import torch.distributed as dist

from hpu_tp.analysis.rules import RULES
from hpu_tp.checks.probe import launches as probe_launches
from hpu_tp.checks.probe import patterns as probe_patterns
from hpu_tp.checks.probe import rules as probe_rules
from hpu_tp.checks.probe import run as probing
from hpu_tp.checks.probe import tools as probe_tools
from hpu_tp.checks.probe.cases import SETUPS, ProbeRequest, Seen
from hpu_tp.checks.probe.isolation import changes, samples
from hpu_tp.checks.tune import read_probe, tune
from hpu_tp.checks.verify.verifier import Verifier
from hpu_tp.cli.app import main
from hpu_tp.plans.plan_file import load_plan
from hpu_tp.plans.probe_file import load_probe, save_probe
from hpu_tp.reports.probe import render
from tests import manual
from tests.checks import probe_stand_in
from tests.checks.chain import Chain
from tests.commands import ROOT
from tests.ranks import run_on_ranks

PAGE = manual.section("tools", "probe")
COMMAND, EXCERPT = re.search(r"```console\n\$ (.*?)\n(.*?)```", PAGE, re.DOTALL).groups()


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe")
    env = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "HPU_TP_PLAN": "none.json"}
    result = subprocess.run(shlex.split(COMMAND), cwd=folder, env=env, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    path = folder / "probe.json"
    return SimpleNamespace(path=path, probe=load_probe(path), out=result.stdout)


def test_it_prints_what_the_page_shows_within_100_columns(clean):
    lines = clean.out.splitlines()
    assert [line for line in EXCERPT.splitlines() if line != "..." and line not in lines] == []
    assert max(map(len, lines)) <= 100
    assert "timed on the emulator and not on a Gaudi" in clean.out


def test_the_emulator_contradicts_nothing_and_shows_the_hazards_that_it_documents(clean):
    probe = clean.probe
    assert (probe.emulated, probe.failures, probe.isolation_holds) == (True, [], True)
    hazards = [case for case in probe.cases if case.section == "hazards"]
    harm = {case.name: case.observed for case in hazards if case.observed != "right"}
    assert harm == {
        **dict.fromkeys(("earlier reader", "permuted operand", "read through an older view"), "wrong"),
        **dict.fromkeys(("write before the wait", "input overwritten"), "wrong"),
        **dict.fromkeys(("dropped collective", "unflushed collective", "skipped collective"), "hangs"),
    }
    assert {case.name for case in hazards if case.status == "not-shown"} == {
        "in-place producer",
        "cloned operand",
        "operand with a twin",
        "send relaunched",
    }
    assert {case.section for case in probe.cases if case.status == "skipped"} <= {"costs"}
    assert any(msgspec.structs.astuple(probe.costs))


def test_every_rule_that_removes_a_break_has_a_case(clean):
    covered = {case.name.partition(":")[0] for case in clean.probe.cases if case.section == "rules"}
    assert covered | {"not-lazy", "direct-group"} == {name for name, rule in RULES.items() if rule.verdict != "keep"}


def test_the_file_names_no_host_user_or_path(clean):
    words = set(re.findall(r"[\w.-]+", text := clean.path.read_text()))
    assert words.isdisjoint({socket.gethostname(), getpass.getuser()})
    assert not re.search(r"(?<!\w)/\w", text)


def records_of(request):
    import tools.emulated_runner.emulated_faults  # noqa: F401

    return list(probing.run_experiments(request))


def probe_on_ranks(setup, done, **env):
    (started, *first), (_, *second) = run_on_ranks(records_of, 2, ProbeRequest(setup, done), env=SETUPS[setup] | env)
    seen = {pair[0].key: probing.merge(pair) for pair in zip(first, second, strict=True)}
    return probing.assemble(started, seen, 2)


def probe_again(clean, setup, keys, **env):
    """The clean probe, with the cases in `keys` run again on an emulator with other variables."""
    others = [key for case in clean.probe.cases if (key := f"{case.section}: {case.name}") not in keys]
    again = probe_on_ranks(setup, others, **env)
    earlier = {(case.section, case.name): case for case in clean.probe.cases}
    cases = [earlier[case.section, case.name] if case.status == "not-run" else case for case in again.cases]
    return msgspec.structs.replace(again, cases=cases)


@pytest.fixture(scope="module")
def faulty(clean):
    keys = {"rules: clean-operand: product", "rules: nothing-pending: after a break", "rules: same-break: view"}
    return probe_again(clean, "plain", keys, HPU_EMULATOR_FAULTS="wrong=1 period=1")


def test_a_fault_contradicts_only_the_rule_that_meets_it(faulty):
    [failure] = faulty.failures
    assert (failure.name, failure.observed) == ("clean-operand: product", "wrong")
    assert failure.detail == "1 of 4,096 values on rank 0"
    assert (faulty.contradicted_rules, faulty.isolation_holds) == ({"clean-operand"}, True)


def test_a_contradiction_exits_with_1_and_still_writes_the_file(faulty, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(probing.Prober, "run", lambda _: faulty)
    monkeypatch.setattr(sys, "argv", ["hpu-tp", "probe", "--emulate", "--output", str(tmp_path / "found.json")])
    with pytest.raises(SystemExit) as ending:
        main()
    assert ending.value.code == 1
    assert load_probe(tmp_path / "found.json") == faulty
    assert re.search(r"clean-operand: product +right +wrong +CONTRADICTS", capsys.readouterr().out)


def test_tune_switches_off_a_contradicted_rule(clean, faulty, tmp_path):
    save_probe(faulty, tmp_path / "faulty.json")
    sites = []
    with contextlib.closing(Chain(3)) as chain:
        for probe in (clean.path, tmp_path / "faulty.json"):
            tune(Verifier(chain, "split"), tmp_path / "plan.json", 1, read_probe(probe))
            sites.append([(site.verdict, site.rule) for site in load_plan(tmp_path / "plan.json").sites.values()])
    assert sites == [[("drop", "clean-operand")] * 3, [("keep", "contradicted-by-probe")] * 3]


def test_other_launch_counts_contradict_the_table_and_the_isolating_op(clean):
    keys = {"launches: all_reduce", "isolation: launches with an all_reduce of a view"}
    probe = probe_again(clean, "counting", keys, PT_HPU_MAX_COMPOUND_OP_SIZE="1")
    assert {f"{case.section}: {case.name}" for case in probe.failures} == keys
    assert probe.failures[0].observed == "2, 2"
    assert (probe.contradicted_rules, probe.isolation_holds) == (frozenset(), False)


@pytest.mark.parametrize(
    ("flag", "rule"), [("PT_HPU_ENABLE_LAZY_COLLECTIVES", "direct-group"), ("PT_HPU_LAZY_MODE", "not-lazy")]
)
def test_without_lazy_collectives_only_one_rule_is_probed(flag, rule):
    probe = probe_on_ranks("plain", [], **{flag: "0"})
    assert [(case.name, case.status) for case in probe.cases] == [(f"{rule}: product", "agrees")]
    assert "need PT_HPU_LAZY_MODE=1 and lazy collectives" in render(probe).plain


def analyzed_cases():
    from hpu_tp import bridge
    from hpu_tp.tracing.recorder import current_stack
    from tests.recording import recorded, report_of

    def run_row(row, marked):
        call, _results, _ = row.prepare()
        if marked:
            bridge.mark_step()
        call()

    def run_pattern(pattern, x):
        return pattern(x.to("hpu"), probe_tools.guarded)

    counts, rules = {}, {}
    for name, row in probe_launches.table(current_stack()).items():
        predicted = tuple(report_of([recorded(run_row, row, marked)]).launches.now for marked in (False, True))
        if row.only_rank in (None, dist.get_rank()):
            counts[name] = predicted, row.predicted
    for rule, examples in probe_rules.PATTERNS.items():
        for name, pattern in examples.items():
            x = probe_tools.values(0, probe_patterns.shape_for(pattern))
            sites = report_of([recorded(run_pattern, pattern, x.to("hpu") if rule == "unseen-operand" else x)]).sites
            rules[rule, name] = next(site.rule for site in sites if site.file == probe_tools.__file__)
    return counts, rules


def test_the_analyzer_predicts_the_same_launches_and_names_the_same_rules():
    for counts, rules in run_on_ranks(analyzed_cases, 2, env=SETUPS["counting"]):
        assert {name: pair for name, pair in counts.items() if pair[0] != pair[1]} == {}
        # The analyzer prefers to isolate these two, and drops the break only where it cannot.
        preferred = {"same-break": "view-operand", "ordered-reader": "other-reader"}
        assert rules == {(rule, name): preferred.get(rule, rule) for rule, name in rules}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.float8_e5m2])
def test_the_bit_comparison_notices_what_a_device_might_change(dtype):
    x = samples(dtype)
    wide = x.double()
    least = torch.finfo(torch.float32 if dtype is torch.float64 else dtype).smallest_normal
    spoiled = {
        "zero": wide + 0.0,
        "denormal": torch.where(wide.abs() < least, wide * 0, wide),
        "infinite": torch.where(wide.isinf(), 1, wide),
        "NaN": torch.where(wide.isnan(), 1, wide),
    }
    assert changes(x, wide.to(dtype)) == ""
    for kind, after in spoiled.items():
        assert re.fullmatch(rf"[\d,]+ {kind}", changes(x, after.to(dtype)))


def test_ranks_merge_to_the_worst_outcome():
    wrong, miscounted = Seen("wrong", False), Seen("2, 2", False, spares_rules=True)
    assert probing.merge([Seen("1, 2"), miscounted, wrong]) == wrong
    assert probing.merge([Seen("", spares_rules=True), Seen("1, 2", spares_rules=True)]).observed == "1, 2"
    for name, worst in (("launch_us", 9), ("copy_gb_per_s", 1)):
        assert probing.merge([Seen("x", figures={name: value}) for value in (5, 9, 1)]).figures == {name: worst}


def test_a_hang_or_a_crash_loses_no_other_case(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(probing, "probe_rank", probe_stand_in.probe_rank)
    monkeypatch.setenv("MEETINGS", str(tmp_path))
    monkeypatch.chdir(ROOT)
    probe = probing.Prober(nproc=2, emulate=True, timeout=5, on_progress=lambda *_: None)
    found = probe.run()
    assert [(case.name, case.observed, case.status, case.detail) for case in found.cases] == [
        ("hangs", "hangs", "agrees", "it did not end within 5 s"),
        ("passes", "right", "agrees", ""),
        ("raises", "crashes", "contradicts", "rank 1 raised RuntimeError"),
        ("is killed", "crashes", "contradicts", "rank 1 ended with status -9"),
        ("passes later", "right", "agrees", ""),
        ("never starts", "", "not-run", ""),
    ]
    assert found.contradicted_rules == {"same-break", "ordered-reader", "other-reader"}
    assert not found.isolation_holds
    assert "cannot use /" in capsys.readouterr().err
    assert b"cannot use" not in msgspec.json.encode(found)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "pass --emulate"),
        (["--emulate", "--nproc", "1"], "from 2 to 16"),
        (["--emulate", "--nproc", "17"], "from 2 to 16"),
        (["--emulate", "--timeout", "nan"], "seconds above 0"),
        (["--emulate", "--output", "missing/probe.json"], "a writable folder"),
        (["--emulate", "--output", "pipe"], "not an ordinary file"),
    ],
)
def test_bad_usage_is_refused_in_one_line(options, message, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    monkeypatch.setattr(sys, "argv", ["hpu-tp", "probe", *options])
    with pytest.raises(SystemExit) as ending:
        main()
    [line] = capsys.readouterr().err.strip().splitlines()
    assert ending.value.code == 2
    assert message in line
