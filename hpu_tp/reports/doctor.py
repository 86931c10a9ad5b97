"""The doctor's report."""

import msgspec
from rich.console import Group
from rich.table import Table
from rich.text import Text

from hpu_tp.checks.doctor.checkup import Checkup
from hpu_tp.settings import PREFIX


def render(checkup: Checkup) -> Group:
    loaded = checkup.bridge
    state = "does not load" if loaded.error else loaded.state.value + (" (the emulator)" if loaded.emulated else "")
    settings = msgspec.structs.asdict(checkup.settings)
    rows = [
        ("Bridge", state),
        *((name, version or "not installed") for name, version in checkup.versions.items()),
        *([("vLLM plugin", checkup.plugin)] if checkup.plugin else []),
        *((PREFIX + name.upper(), str(value)) for name, value in settings.items() if value is not None),
        *checkup.flags.items(),
    ]
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column(style="bold", overflow="fold")
    table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    findings = [
        Text.assemble(
            (f"\n{finding.severity}: ", "bold red" if finding.severity == "problem" else "bold"),
            f"{finding.reason}\n  remedy: {finding.remedy}",
        )
        for finding in checkup.findings
    ]
    problems = sum(finding.severity == "problem" for finding in checkup.findings)
    return Group(
        table,
        *_corrections(checkup),
        *findings,
        Text(f"\n{problems or 'No'} problem{'' if problems == 1 else 's'} found."),
    )


def _corrections(checkup: Checkup) -> list[Table]:
    if not checkup.corrections:
        return []
    title = "\nFaults of vllm-gaudi that the plugin corrects, in every mode"
    table = Table(title=title, title_justify="left", title_style="bold", box=None, pad_edge=False)
    for heading in ("Part", "Fault", "Releases"):
        table.add_column(heading, overflow="fold")
    for fault in checkup.corrections:
        table.add_row(Text(fault.part), Text(fault.symptom), Text(fault.releases))
    return [table]
