"""The sentences and names that the analysis reports share."""

from pathlib import Path, PurePath

from hpu_tp.analysis.report import BreakRow, Finding, Launch, Place, Report, Site

Located = Place | Site | Finding | BreakRow | Launch

_GROUPS = {
    "lazy": "lazy mode with lazy collectives",
    "direct": "lazy mode without lazy collectives",
    "eager": "eager mode",
}
GRADES = {"read": "read in the bridge's source", "inferred": "inferred", "verified": "verified on a device"}


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("ch") else "s")


def printable(text: str) -> str:
    """File and module names are the user's, and must not steer a terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else "?" for letter in text)


def where(place: Located) -> str:
    """The path from the working folder if the file is under it, or else the whole path."""
    file = place.file.removeprefix(f"{Path.cwd()}/")
    return f"{file}:{place.line}" if file else ""


class ShortNames:
    """Names each file by the shortest end of its path that no other file shares."""

    def __init__(self, report: Report) -> None:
        files = [row.file for row in report.breaks] + [row.file for row in report.collectives]
        paths = {file: PurePath(file).parts for file in files}
        self._names = {}
        for file, parts in paths.items():
            others = [other for other in paths.values() if other != parts]
            length = 1
            while any(other[-length:] == parts[-length:] for other in others):
                length += 1
            self._names[file] = "/".join(parts[-length:])

    def of(self, file: str, line: int) -> str:
        return f"{self._names.get(file) or PurePath(file).name}:{line}" if file else "unknown"


def is_lazy(report: Report) -> bool:
    return report.stack.group in ("lazy", "direct")


def period(report: Report) -> str:
    return "per step" if report.steps else "in the run"


def setting(report: Report) -> str:
    stack = report.stack
    if stack.group == "none":
        return "The program did no work on the hpu device, so there are no breaks to explain."
    ranks = counted(report.world_size, "rank")
    facts = [ranks if report.ranks == report.world_size else f"{report.ranks} of {ranks} traced"]
    facts += [counted(report.steps, "step")] if report.steps else []
    facts += [_GROUPS[stack.group], *["signal-from-graph"] * stack.signal_from_graph]
    return ", ".join(facts) + (f", bridge {stack.bridge_version}" if stack.bridge_version else "")


def time_saved(report: Report) -> str:
    saved = report.time_saved
    return f"{saved.low_ms:,.2f} to {saved.high_ms:,.2f} ms"


def notes(report: Report) -> list[str]:
    found = []
    if is_lazy(report):
        found.append("Launches are predicted from the trace, not counted on a device.")
    if report.stack.group == "eager":
        found.append("Eager mode has no lazy graph to break. To analyze lazy mode, set PT_HPU_LAZY_MODE=1.")
    if report.time_saved.high_ms > 0:
        found.append(f"Time saved {period(report)} is an estimate: {time_saved(report)}, at {report.time_saved.basis}.")
    if is_lazy(report) and not report.steps:
        found.append("No module or graph ran, so counts cover the whole run. Mark steps with hpu_tp.step().")
    if report.findings and report.sites:
        found.append("Fix the hazards first: the verdicts assume a program that is right with all its breaks.")
    if report.unfinished_ranks:
        found.append(f"The trace of {rank_list(report.unfinished_ranks)} stops before the program's end.")
    return found


def rank_list(ranks: list[int]) -> str:
    return ("rank " if len(ranks) == 1 else "ranks ") + ", ".join(map(str, ranks))


def verdict_of(report: Report) -> dict[tuple[str, str, int], str]:
    """By the cause, file and line of a break. The bridge's own breaks have none."""
    return {("mark_step", site.file, site.line): site.verdict for site in report.sites}
