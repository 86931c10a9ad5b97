"""A probe's predictions beside its observations, for a terminal of 100 columns."""

import textwrap
from collections import Counter
from collections.abc import Iterator

from rich.text import Text

from hpu_tp.checks.probe.cases import RIGHT
from hpu_tp.plans.probe_file import Case, Probe, Section, Status
from hpu_tp.reports.analysis_words import counted, printable

WIDTH = 100
_TITLES: dict[Section, str] = {
    "launches": "Launches, without and with a mark_step",
    "hazards": "Hazards",
    "isolation": "The isolating op",
    "rules": "Rules",
    "costs": "Costs",
}
_MARKS: dict[Status, tuple[str, str]] = {
    "agrees": ("ok", "green"),
    "not-shown": ("not shown", "dim"),
    "skipped": ("skipped", "dim"),
    "contradicts": ("CONTRADICTS", "bold red"),
    "not-run": ("NOT RUN", "bold red"),
}


def render(probe: Probe) -> Text:
    return Text("\n").join(_lines(probe))


def _lines(probe: Probe) -> Iterator[Text]:
    machine = "the emulator" if probe.emulated else probe.device
    versions = f"bridge {probe.stack.bridge_version}, torch {probe.torch_version}"
    yield _wrapped(f"Probe of {machine}: {probe.world_size} ranks, {versions}", "bold")
    if probe.flags:
        yield _wrapped(" ".join(f"{name}={value}" for name, value in probe.flags.items()))
    for section, title in _TITLES.items():
        if cases := [case for case in probe.cases if case.section == section]:
            if section == "costs" and probe.emulated:
                title += ", timed on the emulator and not on a Gaudi"
            yield Text()
            yield Text(_columns(title, "" if section == "costs" else "Predicted", "Observed").rstrip(), "bold")
            for case in cases:
                yield from _case(case)
    yield Text()
    yield from map(_wrapped, _summary(probe))


def _columns(name: str, predicted: str, observed: str) -> str:
    return f"{name:<56}{predicted:<15}{observed:<17}"


def _case(case: Case) -> Iterator[Text]:
    columns = _columns(f"  {case.name}", case.predicted, case.observed)
    if case.section == "costs" and case.status == "agrees":
        yield Text(columns.rstrip())
    elif case.section == "hazards" and case.status == "agrees" and case.predicted != RIGHT:
        yield Text.assemble(columns, ("shown", "green"))
    else:
        yield Text.assemble(columns, _MARKS[case.status])
    if case.detail and case.status != "agrees":
        yield _wrapped(case.detail, indent=6)


def _summary(probe: Probe) -> Iterator[str]:
    counts = Counter(case.status for case in probe.cases)
    others = "".join(
        f", {counts[status]} {_MARKS[status][0].lower()}" for status in ("skipped", "not-run") if counts[status]
    )
    yield f"{counted(len(probe.cases), 'case')}: {counted(counts['contradicts'], 'contradiction')}{others}."
    if counts["not-shown"]:
        yield "A hazard that did not show is no contradiction, and no proof that it cannot happen."
    if probe.contradicted_rules:
        yield f"Given this file, tune and analyze switch off: {', '.join(sorted(probe.contradicted_rules))}."
    if probe.stack.group != "lazy":
        yield "No break can be saved here. The other cases need PT_HPU_LAZY_MODE=1 and lazy collectives."
    elif not probe.isolation_holds:
        yield "The isolating op did not hold, so given this file, tune keeps every break."
    if probe.emulated:
        yield "This holds the model against the emulator. It says nothing about a Gaudi."


def _wrapped(text: str, style: str = "", indent: int = 0) -> Text:
    margin = " " * indent
    lines = textwrap.fill(
        printable(text), WIDTH, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False
    )
    return Text(lines, style)
