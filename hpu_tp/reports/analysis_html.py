"""The analysis as one web page that loads nothing else."""

from typing import NamedTuple

import jinja2

from hpu_tp.analysis.report import Launch, Report
from hpu_tp.reports import analysis_words as words

_CAPTION_LETTERS = 44
_BLOCK_LETTERS = 18


class Bar(NamedTuple):
    """One launch in the picture: its compute, then its collectives, and the break that ends it."""

    compute: str
    collectives: str
    caption: str
    tooltip: str
    verdict: str


def render(report: Report, title: str) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hpu_tp", "reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    names, verdicts = words.ShortNames(report), words.verdict_of(report)
    before, after = (
        [_bar(launch, names, verdicts) for launch in launches] for launches in (report.layer.before, report.layer.after)
    )
    return environment.get_template("analysis.html.jinja").render(
        report=report, title=title, words=words, names=names, verdicts=verdicts, before=before, after=after
    )


def _bar(launch: Launch, names: words.ShortNames, verdicts: dict[tuple[str, str, int], str]) -> Bar:
    kinds = launch.collectives
    compute = words.counted(launch.ops, "op") if launch.ops else "" if kinds else "copy"
    collectives = kinds[0] if len(kinds) == 1 else words.counted(len(kinds), "collective") if kinds else ""
    line = names.of(launch.file, launch.line)
    room = _CAPTION_LETTERS - len(launch.cause)
    return Bar(
        compute,
        collectives[:_BLOCK_LETTERS],
        f"{launch.cause} · {line if len(line) <= room else '…' + line[1 - room :]}",
        f"{launch.cause} at {words.where(launch)}",
        verdicts.get((launch.cause, launch.file, launch.line), ""),
    )
