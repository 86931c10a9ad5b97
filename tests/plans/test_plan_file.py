import json
import re
from pathlib import Path

import msgspec
import pytest

from hpu_tp.errors import InputError
from hpu_tp.plans.plan import describe_group, relevant_flags, stack_misfit
from hpu_tp.plans.plan_file import MAX_BYTES, digest, load_plan, save_plan

FIXTURE = Path(__file__).parent / "stored" / "version-1.json"
TEXT = FIXTURE.read_text()


def test_a_version_1_plan_opens():
    plan = load_plan(FIXTURE)
    assert [site.verdict for site in plan.sites.values()] == ["isolate", "drop", "keep"]
    assert (plan.stack.world_size, plan.stack.emulated, plan.verification.clean_runs) == (2, True, 20)


def test_the_manuals_plan_is_that_one():
    manual = (Path(__file__).parents[2] / "docs" / "plans.md").read_text()
    assert json.loads(re.search(r"```json\n(.*?)```", manual, re.DOTALL)[1]) == json.loads(TEXT)


SAVED = {
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "one line": json.dumps(json.loads(TEXT), separators=(",", ":")).encode(),
    "sorted with tabs": b"\n " + json.dumps(json.loads(TEXT), indent="\t", sort_keys=True).encode() + b"\n\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_a_plan_is_the_same_however_it_was_saved(tmp_path, form):
    (tmp_path / "plan").write_bytes(SAVED[form])
    plan, clean = load_plan(tmp_path / "plan"), load_plan(FIXTURE)
    assert (plan, digest(plan)) == (clean, digest(clean))


BAD = {
    "empty": (b" \r\n", "is empty"),
    "cut": (TEXT.encode()[:-40], "cut short"),
    "huge": (TEXT.encode() + b" " * MAX_BYTES, "over the limit"),
    "deep": (b"[" * 10**6, "is not JSON"),
    "pickle": (b"\x80\x04\x95\x05\x00\x00}\x94.", "is not JSON"),
    "other json": (b'{"model_type": "minimax_m2"}', "not an hpu_tp plan"),
    "a list": (b"[1]", "not an hpu_tp plan"),
    "newer": (TEXT.replace('"version": 1', '"version": 2').encode(), "plan format 2.*upgrade"),
    "unknown verdict": (TEXT.replace('"drop"', '"skip"').encode(), "damaged.*skip"),
    "half a character": (TEXT.replace("it hung", "\\ud800").encode(), "damaged"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_plan_gets_a_one_line_refusal(tmp_path, case):
    content, message = BAD[case]
    (tmp_path / "plan").write_bytes(content)
    with pytest.raises(InputError, match=message) as raised:
        load_plan(tmp_path / "plan")
    assert "\n" not in str(raised.value)


def test_a_failed_save_leaves_the_old_plan(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    plan, path = load_plan(FIXTURE), tmp_path / "plan.json"
    save_plan(plan, path)
    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.raises(InputError, match="No space"):
        save_plan(msgspec.structs.replace(plan, sites={}), path)
    assert (load_plan(path), list(tmp_path.iterdir())) == (plan, [path])


def test_a_replaced_plan_keeps_its_permissions(tmp_path):
    (tmp_path / "plan.json").touch(0o600)
    save_plan(load_plan(FIXTURE), tmp_path / "plan.json")
    assert (tmp_path / "plan.json").stat().st_mode & 0o777 == 0o600


def test_a_plan_is_saved_through_a_link(tmp_path):
    (tmp_path / "link.json").symlink_to("shared.json")
    save_plan(load_plan(FIXTURE), tmp_path / "link.json")
    assert load_plan(tmp_path / "shared.json") == load_plan(FIXTURE)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"bridge": "1.19.0"}, "bridge 1.19.0+emulated, and this run has bridge 1.19.0"),
        ({"bridge_mode": "eager"}, "bridge mode eager"),
        ({"world_size": 4}, "world size 2, and this run has world size 4"),
        ({"qk_norm": "fused"}, "HPU_TP_QK_NORM=fused"),
        ({"settings": {"HPU_TP_WIRE": "bf16"}}, "HPU_TP_WIRE=(unset), and this run has HPU_TP_WIRE=bf16"),
        ({"flags": {"PT_HPU_ENABLE_SFG": "1"}}, "PT_HPU_ENABLE_SFG=false, and this run has PT_HPU_ENABLE_SFG=1"),
    ],
)
def test_a_misfit_names_both_sides(change, reason):
    stack = load_plan(FIXTURE).stack
    assert reason in stack_misfit(stack, msgspec.structs.replace(stack, **change))


def test_flags_count_by_their_meaning():
    def stack(**environ):
        return msgspec.structs.replace(load_plan(FIXTURE).stack, flags=relevant_flags(environ))

    assert stack_misfit(stack(), stack(PT_HPU_ENABLE_SFG="0", PT_HPU_ENABLE_CACHE_METRICS="1")) is None
    assert stack_misfit(stack(PT_HPU_ENABLE_SFG="True"), stack(PT_HPU_ENABLE_SFG="1")) is None


def test_groups_of_one_kind_have_one_description():
    assert describe_group([0, 1]) == describe_group([6, 7]) != describe_group([0, 4]) == describe_group([3, 7])
