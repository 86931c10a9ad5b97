"""The dump of a stalled or broken job, as plain text: it goes to server logs as well as to terminals."""

from collections.abc import Sequence

from hpu_tp.watchdog.diagnosis import describe_call, describe_end, diagnose, name_ranks
from hpu_tp.watchdog.journal import Entry, Stage
from hpu_tp.watchdog.ranks import Rank

_SHOWN_ENTRIES = 4
_SHOWN_FRAMES = 12
_STAGES = {
    Stage.CALLED: "in the call",
    Stage.RETURNED: "not waited for",
    Stage.WAITING: "in wait()",
    Stage.WAITED: "returned",
    Stage.FAILED: "raised",
    Stage.FLUSHED: "launched by a later break",
    Stage.DROPPED: "dropped before any break",
}


def dump(event: str, ranks: Sequence[Rank]) -> str:
    finding = diagnose(ranks)
    if finding.culprits:
        verdict = f"{name_ranks(finding.culprits)} {'failed' if finding.cause == 'crashed' else 'fell out of step'}"
    else:
        verdict = "the ranks disagree" if finding.cause in ("shape", "sequence") else "no rank is out of step"
    lines = [f"{event}: {verdict}", *finding.lines]
    for rank in ranks:
        if rank.stack or rank.record.entries:
            lines += ["", *_describe_rank(rank)]
    return "\n".join(lines)


def _describe_rank(rank: Rank) -> list[str]:
    lines = [f"rank {rank.rank} {_condition(rank)}"]
    if rank.record.entries:
        lines.append("  last collectives:")
        lines += [f"    {_describe_entry(rank, entry)}" for entry in rank.record.entries[-_SHOWN_ENTRIES:]]
    if frames := rank.program_stack[-_SHOWN_FRAMES:]:
        lines.append("  stack, innermost last:")
        lines += [f"    {f.file}:{f.line} in {f.function}: {f.source}".removesuffix(": ") for f in frames]
    return lines


def _condition(rank: Rank) -> str:
    if rank.error or not rank.alive:
        return describe_end(rank)
    if rank.stopped:
        return "is stopped"
    return "is in native code, holding the GIL" if rank.holds_gil else "is alive"


def _describe_entry(rank: Rank, entry: Entry) -> str:
    number = f" #{entry.number}" if entry.number else ""
    return f"group {rank.group_of(entry).name}{number}: {describe_call(entry)} ({_STAGES[entry.stage]})"
