import json
import re
from pathlib import Path

import msgspec
import pytest

from hpu_tp.errors import InputError
from hpu_tp.plans.plan_file import MAX_BYTES, digest, load_plan, save_plan

STORED = Path(__file__).parent / "stored"
FIXTURE = STORED / "plan-2.json"
TEXT = FIXTURE.read_text()


@pytest.mark.parametrize("name", ["plan-1.json", "plan-2.json"])
def test_a_stored_plan_opens_whole(name):
    """The first has the format of release 0.1.0."""
    assert_opens_whole((STORED / name).read_text(), STORED / name)


def assert_opens_whole(text, path):
    fields, opened = json.loads(text), json.loads(msgspec.json.encode(load_plan(path)))
    assert fields.pop("stack").items() <= opened["stack"].items()
    assert fields.items() <= opened.items()


def test_the_manuals_plan_opens_whole(tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "tools.md").read_text()
    (tmp_path / "plan.json").write_text(text := re.search(r"```json\n(.*?)```", manual, re.DOTALL)[1])
    assert_opens_whole(text, tmp_path / "plan.json")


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
    "newer": (TEXT.replace('"version": 2', '"version": 3').encode(), "plan format 3.*upgrade"),
    "unknown verdict": (TEXT.replace('"keep"', '"skip"').encode(), "damaged.*skip"),
    "half a character": (TEXT.replace("without this", "\\ud800").encode(), "damaged"),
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
