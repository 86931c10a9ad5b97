"""Runs every example on the emulator, and checks the rule or hazard that it gets."""

import re
import textwrap
from pathlib import Path

import pytest

from hpu_tp.analysis.explain import explain
from hpu_tp.analysis.hazards import HAZARDS
from hpu_tp.analysis.rules import OPERAND_RULES, RULES
from hpu_tp.settings import Settings
from tests.analysis import examples
from tests.fuzz.campaign import on_a_pair
from tests.fuzz.pair import FILE, Job

PAGE = (Path(__file__).parents[2] / "docs/rules.md").read_text()
ROWS = dict(re.findall(r"^\| `([a-z]+(?:-[a-z]+)+)` \| (.*)", PAGE, re.MULTILINE))
EXAMPLES = {name: textwrap.dedent(source) for name, source in examples.EXAMPLES.items()}
EXEMPLIFIED = [rule for rule in RULES if rule != "trace-gap"]  # Only a whole program's trace has gaps.
ABOUT_A_HAZARD = ("ordered-reader", "used-before-wait", "hides-race")
FLAGS = {
    "not-lazy": {"PT_HPU_LAZY_MODE": "0"},
    "direct-group": {"PT_HPU_ENABLE_LAZY_COLLECTIVES": "0"},
    "racing-reader": {"PT_HPU_ENABLE_SFG": "1"},
}


def record(pair, names):
    return {
        name: [result.trace for result in pair.run(Job(EXAMPLES[name], 1, "enable_grad", set(), True))]
        for name in names
    }


@pytest.fixture(scope="module")
def traces():
    recorded = on_a_pair(record, [name for name in EXAMPLES if name not in FLAGS])
    for name, flags in FLAGS.items():
        recorded |= on_a_pair(record, [name], flags=flags)
    return recorded


def report_of(traces, name):
    return explain(traces[name], Settings().isolate_bytes).report


def arrow(name):
    return (FILE, EXAMPLES[name].split("# <-")[0].count("\n") + 1)


def site_of(traces, name):
    return next(site for site in report_of(traces, name).sites if (site.file, site.line) == arrow(name))


def test_the_page_has_every_rule_with_its_grade_and_every_hazard():
    assert ROWS.keys() == RULES.keys() | HAZARDS.keys()
    assert all(ROWS[name].startswith(f"{rule.grade} |") for name, rule in RULES.items())


@pytest.mark.parametrize("rule", EXEMPLIFIED)
def test_each_example_gets_its_rule_under_the_heading_of_its_verdict(traces, rule):
    site = site_of(traces, rule)
    heading = re.findall(r"^## Rules that (\w+)", PAGE[: PAGE.index(f"\n| `{rule}` |")], re.MULTILINE)[-1]
    assert (site.rule, site.verdict) == (rule, heading)
    if site.verdict == "keep":
        assert len(site.conflict) == 2


@pytest.mark.parametrize("rule", OPERAND_RULES)
def test_no_other_check_covers_for_one_that_is_switched_off(traces, monkeypatch, rule):
    monkeypatch.delitem(OPERAND_RULES, rule)
    assert site_of(traces, rule).rule != rule
    assert site_of(traces, rule).verdict == ("keep" if rule == "permuted-operand" else "drop")


@pytest.mark.parametrize("hazard", HAZARDS)
def test_each_hazard_is_found_at_its_line(traces, hazard):
    found = {(finding.rule, finding.file, finding.line) for finding in report_of(traces, hazard).findings}
    assert found == {(hazard, *arrow(hazard))}


@pytest.mark.parametrize("rule", [rule for rule in EXEMPLIFIED if rule not in ABOUT_A_HAZARD])
def test_right_programs_have_no_finding(traces, rule):
    assert report_of(traces, rule).findings == []
