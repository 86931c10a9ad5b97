"""Memory that a graphed function shares with its caller in more ways than one. Each program also runs with no graph."""

import re
import textwrap

import pytest

from hpu_tp.analysis.explain import explain
from tests.fuzz.campaign import on_a_pair
from tests.fuzz.pair import Job

# Braces hold the faulty form, and then the corrected one.
FAULTY, CORRECTED = r"\1", r"\2"
PROGRAMS = {
    ("graph-key-too-loose", "an argument that the function updates by name"): """
        def f(x):
            b.mul_(2)
            return x + 1
        f = wrap(f)
        f(a.clone())
        c = f({b|b.clone()}).clone()  # <-
    """,
    ("graph-key-too-loose", "a first argument that the function reads by name"): """
        f = wrap(lambda x: x + b, disable_tensor_cache=True)
        f({b|b.clone()})
        c = f(a).clone()  # <-
    """,
    ("graph-key-too-loose", "an alias of a first argument that the function reads by name"): """
        f = wrap(lambda x: x + b, disable_tensor_cache=True)
        d = b.detach()
        f({d|d.clone()})
        c = f(a).clone()  # <-
    """,
    ("graph-update-lost", "a write to an argument that was returned"): """
        f = wrap(lambda x, y: (x, y + 1))
        f(a.clone(), a.clone())
        c = {f(b, a)[0]|f(b, a)[0].clone()}
        b.add_(1)  # <-
    """,
    ("graph-update-lost", "a write to a result that is an argument"): """
        f = wrap(lambda x, y: (x, y + 1))
        f(a.clone(), a.clone())
        c = {f(b, a)[0]|f(b, a)[0].clone()}
        c.add_(1)  # <-
    """,
    ("graph-output-overwritten", "a view of a result that is left in a global"): """
        def f(x):
            global c
            c = x * 2
        f = wrap(f)
        f(a.clone())  # <-
        d = {c.transpose(0, 2)|c.transpose(0, 2).clone()}
        f(b)
    """,
    ("graph-update-lost", "a returned argument that another graph updates"): """
        def bump(x):
            x.add_(1)  # <-
        f, bump = wrap(lambda x, y: (x, y + 1)), wrap(bump, disable_tensor_cache=True)
        f(a.clone(), a.clone())
        bump(a.clone())
        bump({f(b, a)[0]|f(b, a)[0].clone()})
    """,
    ("graph-output-overwritten", "a result that another capture passes on"): """
        f, same = wrap(lambda x: x * 2), wrap(lambda x: x)
        c = same({f(a.clone())|f(a.clone()).clone()})  # <-
        f(b)
    """,
    ("graph-output-overwritten", "an old result that a graph reads by name"): """
        f, g = wrap(lambda x: x * 2), wrap(lambda x: x + held)
        held = f(a.clone())
        g(a.clone())
        held = f(b)  # <-
        {f(d)|held = f(d)}
        c = g(a).clone()
    """,
    ("graph-input-replaced", "a global that the function only fills"): """
        def f(x):
            c.copy_(x * 2)
        f = wrap(f)
        f(a.clone())
        c = {d|c.copy_(d)}
        f(b)  # <-
    """,
}


def run_all_forms(pair):
    def run(source, form, graphed):
        prelude = "pass" if graphed else "wrap = lambda function, **options: function"
        job = Job(prelude + re.sub(r"{(.*)\|(.*)}", form, textwrap.dedent(source)), 1, "no_grad", set(), traced=True)
        return pair.run(job)

    return {
        (case, form, graphed): run(source, form, graphed)
        for case, source in PROGRAMS.items()
        for form in (FAULTY, CORRECTED)
        for graphed in (False, True)
    }


@pytest.fixture(scope="module")
def outcome():
    results = on_a_pair(run_all_forms)

    def is_right_and_findings(case, form):
        plain, graphed = results[case, form, False], results[case, form, True]
        findings = explain([result.trace for result in graphed], 0).report.findings
        is_right = [result.values for result in graphed] == [result.values for result in plain]
        return is_right, {(finding.rule, finding.line) for finding in findings}

    return is_right_and_findings


@pytest.mark.parametrize("case", PROGRAMS, ids=lambda case: case[1])
def test_the_faulty_form_is_wrong_and_found_at_its_line(outcome, case):
    assert outcome(case, FAULTY) == (False, {(case[0], PROGRAMS[case].split("# <-")[0].count("\n") + 1)})


@pytest.mark.parametrize("case", PROGRAMS, ids=lambda case: case[1])
def test_the_corrected_form_is_right_and_has_no_finding(outcome, case):
    assert outcome(case, CORRECTED) == (True, set())
