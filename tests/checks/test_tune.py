"""The search on real emulated ranks, with faults that only the emulator knows of."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from hpu_tp.analysis.events import Stack
from hpu_tp.checks.tune import CONTRADICTED, FAILED, UNOBSERVED, read_probe, run_log_of, tune
from hpu_tp.checks.verify.verifier import Verifier
from hpu_tp.errors import InputError
from hpu_tp.plans.plan_file import load_plan
from hpu_tp.plans.probe_file import save_probe
from tests import manual
from tests.checks.chain import Chain
from tests.checks.fault_trials import run_trial
from tests.plans.probes import EXACT, contradicting, made_up

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def chain():
    with contextlib.closing(Chain(12, mirrored=True)) as ranks:
        yield ranks


def with_faults(chain, faults):
    chain.variables = {"HPU_EMULATOR_FAULTS": faults and f"{faults} period={chain.sites}"}
    return Verifier(chain, "split")


def pinned(plan, rule=FAILED):
    return [int(name.rpartition("#")[2]) for name, site in plan.sites.items() if site.rule == rule]


@pytest.mark.parametrize(("kind", "seed"), [("wrong", 2), ("hang", 0), ("flaky", 1)])
def test_exactly_the_faulty_sites_are_pinned(kind, seed):
    with contextlib.closing(Chain(12)) as ranks:
        trial = run_trial(ranks, kind, seed, repeats=20 if kind == "flaky" else 2)
    assert (trial.pinned, trial.passes_verify) == (trial.faulty, True)


def test_the_manuals_faults_fire():
    faults = re.search(r'HPU_EMULATOR_FAULTS="(.*?)"', manual.page("contributing"))[1]
    with contextlib.closing(Chain(125, mirrored=True)) as ranks:
        ranks.variables = {"HPU_EMULATOR_FAULTS": faults}
        verifier = Verifier(ranks, "split")
        assert (verifier.check_mode("auto", None, 1), verifier.checks[-1].detail) == (False, "run 1 of 1: it hung")


def test_a_fault_spares_safe_and_fails_auto(chain):
    verifier = with_faults(chain, "wrong=5")
    assert [verifier.check_mode(mode, None, 2) for mode in ("safe", "auto")] == [True, False]


def test_a_site_whose_errors_do_not_reach_the_output_keeps_its_break_and_fails_verify(tmp_path):
    with contextlib.closing(Chain(6, mirrored=True, unused={2, 6})) as ranks:
        verifier = with_faults(ranks, "wrong=2,4")
        plan = tune(verifier, tmp_path / "plan.json", 1).plan
        assert (pinned(plan, UNOBSERVED), pinned(plan), len(plan.relaxed)) == ([2, 6], [4], 3)

        verifier = with_faults(ranks, "wrong=2")
        assert (verifier.check_mode("auto", None, 1), verifier.ok) == (True, False)
        assert re.findall(r"#(\d)", verifier.checks[-1].detail) == ["2", "6"]


def test_a_plan_that_does_not_fit_fails_verify_though_its_answers_match(chain, tmp_path):
    verifier = with_faults(chain, "")
    tune(verifier, path := tmp_path / "plan.json", 1)
    path.write_text(path.read_text().replace("+emulated", ""))
    assert verifier.check_mode("auto", path, 1)
    assert (verifier.ok, verifier.checks[-1].name) == (False, "the plan fits")


@pytest.mark.parametrize(
    ("cases", "count"),
    [
        ([EXACT, contradicting("clean-operand")], 12),
        ([EXACT, contradicting("direct-group")], 0),
        ([contradicting("float32", "isolation")], 12),
    ],
)
def test_sites_that_rest_on_a_contradicted_rule_keep_their_breaks(chain, tmp_path, cases, count):
    verifier = with_faults(chain, "")
    plan = tune(verifier, tmp_path / "plan.json", 1, made_up(*cases, bridge=verifier.stack.bridge)).plan
    assert len(pinned(plan, CONTRADICTED)) == sum(site.verdict == "keep" for site in plan.sites.values()) == count


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"stack": Stack(bridge_version="1.22.0")}, "is of bridge 1.22.0"),
        ({"stack": Stack(group="eager")}, "without lazy collectives"),
        ({"flags": {"PT_HPU_ENABLE_SFG": "1"}}, "PT_HPU_ENABLE_SFG=false, not 1"),
    ],
)
def test_a_probe_of_another_stack_is_refused(chain, tmp_path, change, told):
    verifier = with_faults(chain, "")
    save_probe(msgspec.structs.replace(made_up(bridge=verifier.stack.bridge), **change), tmp_path / "probe.json")
    with pytest.raises(InputError, match=f"{told}.*probe again"):
        tune(verifier, tmp_path / "plan.json", 1, read_probe(tmp_path / "probe.json"))


def test_only_a_device_earns_the_grade_verified(chain, tmp_path, monkeypatch):
    def grades():
        return {site.grade for site in tune(with_faults(chain, ""), tmp_path / "plan.json", 1).plan.sites.values()}

    assert grades() == {"inferred"}
    monkeypatch.setattr("hpu_tp.plans.plan_file.PlanStack.emulated", False)
    assert grades() == {"verified"}


def tune_until_killed(path):
    def die_at_the_eighth_run_of_the_search(*progress):
        if run_log_of(path).exists() and len(run_log_of(path).read_text().split("\n")) > 12 + 8:
            os.kill(os.getpid(), signal.SIGKILL)

    verifier = with_faults(Chain(12, mirrored=True), "wrong=4,9")
    verifier.on_progress = die_at_the_eighth_run_of_the_search
    tune(verifier, path, 3)


def test_a_killed_tune_keeps_the_old_plan_and_resumes(chain, tmp_path):
    whole = tune(with_faults(chain, "wrong=4,9"), tmp_path / "whole.json", 3)
    (path := tmp_path / "plan.json").write_text("the old plan")
    code = f"from {__name__} import Path, tune_until_killed; tune_until_killed(Path({str(path)!r}))"
    killed = subprocess.run([sys.executable, "-c", code], cwd=ROOT, timeout=240)
    assert (killed.returncode, path.read_text()) == (-signal.SIGKILL, "the old plan")
    with run_log_of(path).open("a") as journal:
        journal.write('\n{"stage": "cut sh')

    verifier = with_faults(chain, "wrong=4,9")
    before = chain.runs
    resumed = tune(verifier, path, 3)
    assert (resumed.resumed_runs, chain.runs - before - 1) == (8, whole.runs - 8)
    assert pinned(load_plan(path)) == [4, 9]
    assert msgspec.to_builtins(resumed.plan) == msgspec.to_builtins(whole.plan)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["plan.json", "whole.json"]


def test_the_runs_of_another_workload_are_not_resumed(chain, tmp_path, monkeypatch):
    def interrupt(doing, done, total, detail):
        if doing.startswith("Trying") and done:
            raise KeyboardInterrupt

    verifier = with_faults(chain, "wrong=4")
    verifier.on_progress = interrupt
    with pytest.raises(KeyboardInterrupt):
        tune(verifier, tmp_path / "plan.json", 1)
    monkeypatch.setattr(chain, "fingerprint", "edited")
    tuned = tune(with_faults(chain, ""), tmp_path / "plan.json", 1)
    assert (tuned.resumed_runs, pinned(tuned.plan)) == (0, [])
