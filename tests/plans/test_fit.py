from pathlib import Path

import msgspec
import pytest

from hpu_tp.plans.fit import (
    NO_GRAPH,
    SiteCall,
    bound,
    call_misfit,
    describe_group,
    plan_misfit,
    relevant_flags,
    stack_misfit,
)
from hpu_tp.plans.plan_file import PlannedSite, load_plan

FIXTURE = Path(__file__).parent / "stored" / "plan-1.json"
CALL = SiteCall("model.py:7#1", "path", ("model.py aaaa",), "bfloat16", (4, 1, 64), "mm")


def test_a_version_1_plan_fits_nothing():
    plan = load_plan(FIXTURE)
    assert "format 1, which does not record the code" in plan_misfit(plan, plan.stack)


@pytest.mark.parametrize(
    ("shapes", "change", "reason"),
    [
        ([], {}, None),
        ([], {"producer": NO_GRAPH}, "this one is from a step outside an HPU graph"),
        ([], {"producer": "relu"}, "it was verified on operands from mm, and this one is from relu"),
        ([], {"dtype": "float32"}, "it was verified on bfloat16[4, 1, 64], and its operand is float32[4, 1, 64]"),
        ([], {"shape": (8, 1, 64)}, "its operand is bfloat16[8, 1, 64]"),
        ([(2, 1, 64)], {"shape": (8, 128, 64)}, None),
        ([(2, 1, 64)], {"shape": (4, 1, 128)}, "it was verified on bfloat16[*, *, 64]"),
        ([(2, 1, 64)], {"shape": (4, 64)}, "its operand is bfloat16[4, 64]"),
        ([(8,), (24,)], {"shape": (40,)}, None),
        ([], {"callers": "other"}, "it was verified with other callers"),
        ([], {"callers": "other", "sources": ("model.py bbbb",)}, "model.py has changed since it was verified"),
        ([], {"site": "model.py:8#1", "sources": ("model.py bbbb",)}, "model.py has changed since it was verified"),
        ([], {"site": "head.py:7#1", "sources": ("head.py cccc",)}, "head.py was not verified"),
        ([], {"site": "model.py:7#2"}, "the site was not verified"),
    ],
)
def test_a_verdict_holds_only_for_its_code_and_its_operand(shapes, change, reason):
    verified = [CALL, *(msgspec.structs.replace(CALL, shape=shape) for shape in shapes)]
    site = bound(PlannedSite("drop", "clean-operand", "inferred"), verified)
    plan = msgspec.structs.replace(load_plan(FIXTURE), sources=list(CALL.sources), sites={CALL.site: site})
    found = call_misfit(plan, msgspec.structs.replace(CALL, **change))
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"bridge": "1.19.0"}, "bridge 1.19.0+emulated, and this run has bridge 1.19.0"),
        ({"bridge_mode": "compile"}, "bridge mode compile"),
        ({"world_size": 4}, "world size 2, and this run has world size 4"),
        ({"qk_norm": "fused"}, "HPU_TP_QK_NORM=fused"),
        ({"settings": {"HPU_TP_WIRE": "bf16"}}, "HPU_TP_WIRE=(unset), and this run has HPU_TP_WIRE=bf16"),
        ({"flags": {"PT_HPU_ENABLE_SFG": "1"}}, "PT_HPU_ENABLE_SFG=false, and this run has PT_HPU_ENABLE_SFG=1"),
    ],
)
def test_a_misfit_names_both_sides(change, reason):
    stack = load_plan(FIXTURE).stack
    assert reason in stack_misfit(stack, msgspec.structs.replace(stack, **change))


def test_a_plan_does_not_outlive_an_upgrade():
    before, after = (
        msgspec.structs.replace(load_plan(FIXTURE).stack, packages={"vllm": version}) for version in ("0.21", "0.26")
    )
    assert stack_misfit(before, after) == "it was verified with vllm 0.21, and this run has vllm 0.26"


def test_flags_count_by_their_meaning():
    def stack(**environ):
        return msgspec.structs.replace(load_plan(FIXTURE).stack, flags=relevant_flags(environ))

    assert stack_misfit(stack(), stack(PT_HPU_ENABLE_SFG="0", PT_HPU_ENABLE_CACHE_METRICS="1")) is None
    assert stack_misfit(stack(PT_HPU_ENABLE_SFG="True"), stack(PT_HPU_ENABLE_SFG="1")) is None


def test_groups_of_one_kind_have_one_description():
    assert describe_group([0, 1]) == describe_group([6, 7]) != describe_group([0, 4]) == describe_group([3, 7])


def test_a_plan_that_calls_compile_mode_eager_still_fits(tmp_path):
    text = FIXTURE.with_name("plan-2.json").read_text()
    for word in ("eager", "compile"):
        (tmp_path / word).write_text(text.replace("lazy with lazy collectives", word))
    stored, today = load_plan(tmp_path / "eager"), load_plan(tmp_path / "compile")
    assert (stored, plan_misfit(stored, today.stack), today.stack.bridge_mode) == (today, None, "compile")
