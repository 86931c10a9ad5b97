import codecs
import json
from pathlib import Path

import msgspec
import pytest

from hpu_tp.errors import InputError
from hpu_tp.plans.probe_file import MAX_BYTES, Case, load_probe, save_probe
from tests.plans.probes import EXACT, contradicting, made_up

GOOD = msgspec.json.format(msgspec.json.encode(made_up()))


def test_it_reads_back_as_saved_and_with_a_bom_and_crlf(tmp_path):
    path = tmp_path / "probe.json"
    save_probe(made_up(), path)
    assert load_probe(path) == made_up()
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b" \r\n"))
    assert load_probe(path) == made_up()
    assert list(tmp_path.iterdir()) == [path]


def test_the_probe_that_release_0_1_0_wrote_opens_whole():
    path = Path(__file__).parent / "stored" / "probe-1.json"
    probe = load_probe(path)
    assert json.loads(msgspec.json.encode(probe)) == json.loads(path.read_text())
    assert (probe.isolation_holds, probe.contradicted_rules) == (True, set())


BAD = {
    "is empty": b" \r\n",
    "cut short": GOOD[:-20],
    "not JSON": b"[" * 100_000,
    "over the limit": GOOD + b" " * MAX_BYTES,
    "not an hpu_tp probe": b'{"format": "hpu_tp plan", "version": 1}',
    "has probe format 2": GOOD.replace(b'"version": 1', b'"version": 2'),
    "damaged.*launch_us": GOOD.replace(b"2000", b"NaN"),
    "damaged.*status": GOOD.replace(b"agrees", b"fine"),
    "damaged.*cases": msgspec.json.encode(msgspec.structs.replace(made_up(), cases=[])),
    "damaged.*surrogate": GOOD.replace(b"GAUDI2", rb"\ud800"),
    "cannot read": None,
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_refused_in_one_line(tmp_path, message):
    path = tmp_path / "file"
    if BAD[message] is not None:
        path.write_bytes(BAD[message])
    with pytest.raises(InputError, match=f"^[^\n]*{message}[^\n]*hpu-tp probe[^\n]*$"):
        load_probe(path)


@pytest.mark.parametrize(
    ("cases", "rules", "holds"),
    [
        ([EXACT, Case("isolation", "float16", "exact", "no such dtype", "skipped")], set(), True),
        ([EXACT, Case("hazards", "H2", "may be wrong", "right", "not-shown")], set(), True),
        ([EXACT, Case("isolation", "int8", "exact", "", "not-run")], set(), False),
        ([EXACT, contradicting("clean-operand"), contradicting("no-such-rule")], {"clean-operand"}, True),
        ([EXACT, contradicting("custom-producer")], {"custom-producer"}, False),
        ([contradicting("direct-group")], {"direct-group"}, False),
    ],
)
def test_what_it_switches_off(cases, rules, holds):
    probe = made_up(*cases)
    assert (probe.contradicted_rules, probe.isolation_holds) == (rules, holds)
