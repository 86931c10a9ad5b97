"""`analyze --probe`, on a saved trace of the emulator."""

import json
import sys

import msgspec
import pytest

from hpu_tp.analysis.explain import PUBLISHED_COST
from hpu_tp.analysis.rules import RULES
from hpu_tp.analysis.trace_file import load_traces
from hpu_tp.checks.probe.advice import caveats, explain_with_probe
from hpu_tp.cli.app import main
from hpu_tp.plans.probe_file import Case, save_probe
from tests.plans.probes import EXACT, contradicting, made_up
from tests.recording import SAVED_TRACE

EMULATOR, KEPT = "1.19.0+emulated", ("keep", "contradicted-by-probe")


def report_with(probe, bridge=EMULATOR):
    traces = load_traces(SAVED_TRACE)
    for trace in traces:
        trace.stack = msgspec.structs.replace(trace.stack, bridge_version=bridge)
    return explain_with_probe(traces, 2**20, probe).report


def verdicts(report):
    return [(site.verdict, site.rule) for site in report.sites[:2]]


def test_a_contradicted_rule_keeps_its_break_and_loses_its_saving():
    trusting, doubting = report_with(made_up()), report_with(made_up(EXACT, contradicting("clean-operand")))
    assert verdicts(trusting) == [("drop", "clean-operand"), ("isolate", "view-operand")]
    assert verdicts(doubting) == [KEPT, ("isolate", "view-operand")]
    assert doubting.sites[0].change == "Leave this mark_step."
    assert trusting.launches.advised < doubting.launches.advised < doubting.launches.now


def test_nothing_is_isolated_if_the_op_failed():
    report = report_with(made_up(Case("isolation", "float32", "exact", "changed", "contradicts")))
    assert verdicts(report) == [("drop", "clean-operand"), KEPT]


def test_with_every_rule_contradicted_nothing_is_saved():
    report = report_with(made_up(*(contradicting(name) for name, rule in RULES.items() if rule.verdict != "keep")))
    assert {site.verdict for site in report.sites} == {"keep"}
    assert report.launches.advised == report.launches.now


@pytest.mark.parametrize(
    ("probed", "traced", "label", "caveat"),
    [
        ("1.22.0", "1.22.0", "on GAUDI2, bridge 1.22.0)", ""),
        ("1.22.0", "1.23.0", "on GAUDI2, bridge 1.22.0; another stack than this run's)", "another bridge"),
        (EMULATOR, EMULATOR, "on the emulator, not on a Gaudi)", ""),
    ],
)
def test_the_cost_is_the_probes_and_says_where_it_was_timed(probed, traced, label, caveat):
    report = report_with(probe := made_up(bridge=probed), traced)
    saved = report.launches.now - report.launches.advised
    assert (report.time_saved.low_ms, report.time_saved.high_ms) == pytest.approx((saved, 2 * saved))
    assert report.time_saved.basis.endswith(label)
    assert [caveat in text for text in caveats(probe, report.stack)] == [True] * bool(caveat)


def test_the_emulators_times_are_not_used_for_a_device():
    report = report_with(probe := made_up(bridge=EMULATOR), "1.22.0")
    assert report.time_saved.basis == PUBLISHED_COST.basis
    assert "its times are not used" in caveats(probe, report.stack)[0]


@pytest.mark.parametrize(
    ("variable", "options", "status"),
    [
        ("probe.json", [], 0),
        ("missing.json", ["--probe", "probe.json"], 0),
        ("missing.json", [], 2),
        ("probe.json", ["--html", "probe.json"], 2),
    ],
)
def test_the_command_takes_the_option_or_else_the_setting(variable, options, status, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    save_probe(made_up(EXACT, contradicting("clean-operand", "launches")), tmp_path / "probe.json")
    monkeypatch.setenv("HPU_TP_PROBE", variable)
    monkeypatch.setattr(sys, "argv", ["hpu-tp", "analyze", str(SAVED_TRACE), "--json", "out.json", *options])
    with pytest.raises(SystemExit) as ending:
        main()
    assert ending.value.code == status
    if not status:
        assert json.loads((tmp_path / "out.json").read_text())["sites"][0]["rule"] == KEPT[1]
        assert "predicted launches may be off" in capsys.readouterr().out
