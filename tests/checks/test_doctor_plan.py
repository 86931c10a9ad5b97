from pathlib import Path

import pytest
from msgspec.structs import replace

from hpu_tp.bridge import State
from hpu_tp.checks.doctor import checkup as doctor
from hpu_tp.checks.doctor.loading import LoadedBridge
from hpu_tp.plans.plan_file import ReplayApproval, load_plan, save_plan

PLAN = Path(__file__).parents[1] / "plans" / "stored" / "plan-2.json"


@pytest.mark.parametrize(
    ("version", "env", "rule", "told"),
    [
        ("1.19.0+emulated", {}, "plan-fits", "removes 3 of 4 breaks"),
        ("1.19.0", {}, "plan-misfit", "verified with bridge 1.19.0+emulated"),
        ("1.19.0+emulated", {"PT_HPU_ENABLE_SFG": "1"}, "plan-misfit", "PT_HPU_ENABLE_SFG=1"),
        ("1.19.0+emulated", {"HPU_TP_QK_NORM_TOKENS": "64"}, "plan-misfit", "HPU_TP_QK_NORM_TOKENS=64"),
        ("1.19.0+emulated", {"HPU_TP_PLAN": str(PLAN.with_name("plan-1.json"))}, "plan-misfit", "it has format 1"),
        ("1.19.0+emulated", {"HPU_TP_PLAN": __file__}, "plan-unreadable", "is not JSON"),
    ],
)
def test_the_doctor_holds_the_plan_against_the_machine(monkeypatch, version, env, rule, told):
    monkeypatch.setattr(doctor, "load_bridge", lambda env: LoadedBridge(State.LAZY_COLLECTIVES, version=version))
    checkup = doctor.examine(emulate=True, environ={"HPU_TP_PLAN": str(PLAN), "HPU_TP_QK_NORM": "adaptive", **env})
    (finding,) = [finding for finding in checkup.findings if finding.rule.startswith("plan-")]
    assert (finding.rule, told in finding.reason, checkup.ok) == (rule, True, rule == "plan-fits")


@pytest.mark.parametrize(("passed", "told"), [(True, "approves replay"), (False, "keeps replay off")])
def test_a_plan_of_compile_mode_is_described(monkeypatch, tmp_path, passed, told):
    lazy = load_plan(PLAN)
    stack = replace(lazy.stack, bridge_mode="compile", device="GAUDI2")
    plan = replace(lazy, stack=stack, sites={}, replay=ReplayApproval(passed, "why"), engine={"max_num_seqs": "4"})
    save_plan(plan, tmp_path / "plan.json")
    monkeypatch.setattr(doctor, "load_bridge", lambda env: LoadedBridge(State.EAGER, version=stack.bridge))
    checkup = doctor.examine(emulate=True, environ={"HPU_TP_PLAN": str(tmp_path / "plan.json")})
    (finding,) = [finding for finding in checkup.findings if finding.rule == "plan-fits"]
    assert told in finding.reason
    assert finding.remedy.endswith("world size 2, GAUDI2, max_num_seqs=4.")
