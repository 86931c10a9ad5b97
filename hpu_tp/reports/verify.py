"""The results of `verify` and `tune`, for a terminal and as JUnit XML."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from rich.console import Group
from rich.text import Text

from hpu_tp.checks.tune import Tuned
from hpu_tp.checks.verify.verifier import Verifier, describe_runs
from hpu_tp.checks.verify.workload import Check

_STATUS = {True: ("ok      ", "green"), False: ("FAILED  ", "bold red"), None: ("skipped ", "yellow")}
_NOT_PRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff\ufffe\uffff]")


def title(verifier: Verifier) -> str:
    name, stack = verifier.workload.name, verifier.stack
    if stack is None:
        return name
    if stack.emulated:
        return f"{name}, on the emulator"
    return f"{name}, on bridge {stack.bridge} ({stack.bridge_mode})" if stack.bridge else f"{name}, with no bridge"


def render_checks(verifier: Verifier) -> Group:
    lines = [Text(_printable(title(verifier)), style="bold")]
    for check in verifier.checks:
        lines.append(Text.assemble(_STATUS[check.ok], (check.name, "bold"), f": {_printable(check.detail)}"))
    return Group(*lines)


def render_tuned(tuned: Tuned, path: Path) -> Group:
    plan = tuned.plan
    counts = Counter(site.verdict for site in plan.sites.values())
    resumed = f", {tuned.resumed_runs} of them before the interruption" if tuned.resumed_runs else ""
    outcome = (
        f"Replay {'is approved' if plan.replays else 'stays off'}: {plan.replay.evidence}"
        if plan.replay
        else f"{len(plan.sites)} sites: {counts['drop']} drop their break, {counts['isolate']} isolate their operand, "
        f"{counts['keep']} keep their break"
    )
    lines = [f"{outcome}. Runs in the search: {tuned.runs}{resumed}."]
    pins: dict[str, list[str]] = {}
    for name, site in plan.sites.items():
        if site.evidence:
            pins.setdefault(site.evidence, []).append(name)
    for evidence, names in pins.items():
        lines.append(f"Pinned {', '.join(names) if len(names) <= 3 else f'{len(names)} sites'}: {evidence}")
    if verification := plan.verification:
        lines.append(f"The plan passed {describe_runs(verification.clean_runs, verification.fault_rate)}.")
    if plan.stack.emulated:
        lines.append("It was verified on the emulator, so a Gaudi will not use it.")
    settings = {"HPU_TP_MODE": "auto", "HPU_TP_QK_NORM": plan.stack.qk_norm, **plan.stack.settings}
    settings["HPU_TP_PLAN"] = str(path.absolute())
    variables = " ".join(f"{name}={shlex.quote(value)}" for name, value in settings.items())
    lines += [f"Wrote {path}. To use it:", f"  export {variables}"]
    return Group(*(Text(_printable(line)) for line in lines))


def junit_xml(suite_name: str, checks: Sequence[Check]) -> bytes:
    suites = ElementTree.Element("testsuites")
    totals = {"tests": str(len(checks)), "failures": str(sum(check.ok is False for check in checks)), "errors": "0"}
    seconds = f"{sum(check.seconds for check in checks):.2f}"
    suite = ElementTree.SubElement(suites, "testsuite", totals, name=_printable(suite_name), time=seconds)
    for check in checks:
        case = ElementTree.SubElement(suite, "testcase", classname="hpu_tp", name=check.name, time=str(check.seconds))
        detail = _printable(check.detail)
        if check.ok:
            ElementTree.SubElement(case, "system-out").text = detail
        else:
            kind = "skipped" if check.ok is None else "failure"
            ElementTree.SubElement(case, kind, message=detail.partition("\n")[0]).text = detail
    ElementTree.indent(suites)
    return ElementTree.tostring(suites, encoding="utf-8", xml_declaration=True) + b"\n"


def _printable(text: str) -> str:
    return _NOT_PRINTABLE.sub("?", text)
