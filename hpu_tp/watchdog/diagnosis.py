"""Finds the rank that fell out of step, and says so in plain text, which goes to server logs as well as to terminals.

When one rank goes wrong all stall or die, so causes are tried root first.
"""

import re
import signal
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

from hpu_tp.analysis.disagreements import minority, sides, signature
from hpu_tp.errors import name_ranks
from hpu_tp.watchdog.journal import Entry, Group, Stage
from hpu_tp.watchdog.ranks import Rank, program_frames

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
_LOST_A_PEER = re.compile(
    r"gloo|hccl|connection (closed|reset)|broken pipe|Dist\w*Error|^HpuTpError: .*broadcast_dict", re.IGNORECASE
)

Calls = dict[int, Entry]
"""One collective, as each rank issued it."""


class _Cause(NamedTuple):
    lines: Sequence[str]
    culprits: Collection[int] = ()
    """Empty when no side has a majority."""
    verb: str = "fell out of step"


def dump(event: str, ranks: Sequence[Rank]) -> str:
    """The verdict and its grounds, and then each rank's last collectives and stack."""
    finders = (_killed, _stopped, find_mismatch, _crashed, _unlaunched, _behind, _crossed, _failed)
    if cause := next(filter(None, (find(ranks) for find in finders)), None):
        verdict = f"{name_ranks(cause.culprits)} {cause.verb}" if cause.culprits else "the ranks disagree"
        lines = [f"{event}: {verdict}", *cause.lines]
    else:
        started = any(rank.record.entries for rank in ranks)
        state = "All ranks issued the same collectives" if started else "No rank has reached its first collective"
        lines = [f"{event}: no rank is out of step", f"{state}. The stacks show where they are stuck."]
    for rank in ranks:
        if rank.stack or rank.record.entries:
            lines += ["", *_describe_rank(rank)]
    return "\n".join(lines)


def _describe_rank(rank: Rank) -> list[str]:
    lines = [f"rank {rank.rank} {_condition(rank)}"]
    if rank.record.entries:
        lines.append("  last collectives:")
        lines += [f"    {_describe_entry(entry)}" for entry in rank.record.entries[-_SHOWN_ENTRIES:]]
    for title, stack in (("stack, innermost last", rank.stack), ("another thread waits for the device", rank.reader)):
        if frames := program_frames(stack)[-_SHOWN_FRAMES:]:
            lines.append(f"  {title}:")
            lines += [f"    {f.file}:{f.line} in {f.function}: {f.source}".removesuffix(": ") for f in frames]
    return lines


def _condition(rank: Rank) -> str:
    if rank.error or not rank.alive:
        return _describe_end(rank)
    if rank.stopped:
        return "is stopped"
    return "is in native code, holding the GIL" if rank.holds_gil else "is alive"


def _describe_entry(entry: Entry) -> str:
    number = f" #{entry.number}" if entry.number else ""
    return f"group {entry.group.name}{number}: {_describe_call(entry)} ({_STAGES[entry.stage]})"


def _describe_call(entry: Entry) -> str:
    operand = f" {entry.dtype}{list(entry.shape)}" if entry.dtype else ""
    return f"{entry.kind}{operand} at {entry.site}"


def _describe_side(side: Sequence[int], calls: Calls) -> str:
    return f"  {name_ranks(side)}: {_describe_call(calls[side[0]])}"


def _describe_group(group: Group) -> str:
    return f"{group.backend} group {group.name} ({name_ranks(group.members)})"


def _describe_end(rank: Rank) -> str:
    if rank.error:
        return f"raised {rank.error.splitlines()[0][:300]}"
    if rank.status is None:
        return "is gone"
    if rank.status < 0:
        name = next((known.name for known in signal.Signals if known == -rank.status), f"signal {-rank.status}")
        return f"was killed by {name}"
    return f"exited with status {rank.status}"


def unmatched(rank: Rank, ranks: Sequence[Rank]) -> list[tuple[Entry, list[int]]]:
    """The rank's collectives that some members have not issued, each with those members."""
    counts = {g: {peer.rank: peer.count(g) for peer in ranks if peer.rank in g.members} for g in rank.record.counts}
    absent = (
        (entry, [peer for peer, count in counts[entry.group].items() if count < entry.number])
        for entry in rank.record.entries
    )
    return [(entry, peers) for entry, peers in absent if peers]


def _blame(ranks: Sequence[Rank], describe: Callable[[Rank], str], verb: str = "fell out of step") -> _Cause | None:
    lines = [f"rank {rank.rank} {describe(rank)}" for rank in ranks]
    return _Cause(lines, [rank.rank for rank in ranks], verb) if ranks else None


def _killed(ranks: Sequence[Rank]) -> _Cause | None:
    # A backend aborts the process that receives a message of the wrong size, which may be an innocent one.
    killed = [rank for rank in ranks if (rank.status or 0) < 0 and rank.status != -signal.SIGABRT and not rank.error]
    return _blame(killed, _describe_end)


def _stopped(ranks: Sequence[Rank]) -> _Cause | None:
    stopped = [rank for rank in ranks if rank.stopped]
    return _blame(stopped, lambda _: "is stopped, by SIGSTOP or job control")


def _crashed(ranks: Sequence[Rank]) -> _Cause | None:
    def failed_by_itself(rank: Rank) -> bool:
        if rank.error:
            return not _LOST_A_PEER.search(rank.error)
        return (rank.status or 0) > 0

    return _blame(list(filter(failed_by_itself, ranks)), _describe_end, "failed")


def _failed(ranks: Sequence[Rank]) -> _Cause | None:
    """With no other explanation: the ranks that ended without an error from the backend, or else those with one."""
    silent = [rank for rank in ranks if not rank.alive and not rank.error and rank.status != 0]
    return _blame(silent or [rank for rank in ranks if rank.error], _describe_end, "failed")


def _collectives(ranks: Sequence[Rank]) -> list[Calls]:
    """Every collective on record, the earliest first."""
    found: dict[tuple[Group, int], Calls] = defaultdict(dict)
    for rank in ranks:
        for entry in rank.record.entries:
            if entry.number:
                found[entry.group, entry.number][rank.rank] = entry
    return sorted(found.values(), key=lambda calls: max(entry.time for entry in calls.values()))


def _signatures(calls: Calls) -> dict[int, Hashable]:
    return {rank: signature(entry.kind, entry.dtype, entry.shape) for rank, entry in calls.items()}


def _places(calls: Calls) -> dict[int, Hashable]:
    """What is equal on ranks that are at the same point of the same program, even in different groups."""
    return {rank: (call.kind, call.site, call.group.backend, len(call.group.members)) for rank, call in calls.items()}


def _at_order(ranks: Sequence[Rank], order: int) -> Calls:
    return {rank.rank: entry for rank in ranks for entry in rank.record.entries if entry.order == order}


def find_mismatch(ranks: Sequence[Rank]) -> _Cause | None:
    calls = next((calls for calls in _collectives(ranks) if len(sides(_signatures(calls))) > 1), None)
    if not calls:
        return None
    first = next(iter(calls.values()))
    # In a tie, as in any group of two, the ranks of the other groups show what the program does at this point.
    size = len(first.group.members)
    witnesses = {rank: call for rank, call in _at_order(ranks, first.order).items() if len(call.group.members) == size}
    culprits = minority(_signatures(calls)) or minority(_signatures(witnesses | calls)) & set(calls)
    same_call = len({(entry.kind, entry.site) for entry in calls.values()}) == 1
    what = "The same call has another shape or dtype" if same_call else "A collective was skipped, added or reordered"
    lines = [f"{what}. The ranks disagree on collective {first.number} of {_describe_group(first.group)}:"]
    lines += [_describe_side(side, calls) for side in sides(_signatures(calls))]
    return _Cause(lines + _first_other_line(ranks, culprits, calls), culprits)


def _first_other_line(ranks: Sequence[Rank], culprits: set[int], noticed: Calls) -> list[str]:
    """Among collectives of one shape, a skipped one is noticed late. The source lines show where it happened."""
    for calls in _collectives(ranks):
        if calls == noticed:
            break
        parties = sides(_places(calls))
        if len(parties) == 2 and culprits in map(set, parties):
            places = [_describe_side(side, calls) for side in parties]
            return [f"Their source lines first differ at collective {calls[parties[0][0]].number}:", *places]
    return []


def _unlaunched(ranks: Sequence[Rank]) -> _Cause | None:
    by_number = {rank.rank: rank for rank in ranks}

    def held_back(rank: Rank, entry: Entry) -> bool:
        reads_a_value = rank.waits_for_device and not rank.in_collective
        return entry.stage == Stage.DROPPED or (entry.stage == Stage.RETURNED and not reads_a_value)

    for calls in _collectives(ranks):
        late = [rank for rank, entry in calls.items() if entry.group.lazy and held_back(by_number[rank], entry)]
        if late and len(late) < len(calls):
            entry = calls[late[0]]
            dropped = entry.stage == Stage.DROPPED
            why = "released its result and its Work before any break" if dropped else "reached no break after it"
            lines = (
                f"Collective {entry.number} of {_describe_group(entry.group)} was issued but never launched:",
                f"{_describe_side(late, calls)}; {why}. Call wait() on its Work.",
                f"  {name_ranks(set(calls) - set(late))}: launched it",
            )
            return _Cause(lines, late)
    return None


def _behind(ranks: Sequence[Rank]) -> _Cause | None:
    """The ranks that others wait for, and that wait for nobody."""
    waits = {rank.rank: unmatched(rank, ranks) for rank in ranks}
    culprits = {peer for own in waits.values() for _, peers in own for peer in peers if not waits[peer]}
    lines = []
    for culprit in (rank for rank in ranks if rank.rank in culprits):
        awaited = (entry for own in waits.values() for entry, peers in own if culprit.rank in peers)
        entry = min(awaited, key=lambda entry: entry.time)
        ahead = [rank.rank for rank in ranks if rank.count(entry.group) >= entry.number]
        end = "" if culprit.alive and not culprit.error else f", and {_describe_end(culprit)}"
        held_up = "waiting for its device" if culprit.waits_for_device else "before this one"
        lines += [
            f"rank {culprit.rank} has not issued collective {entry.number} of {_describe_group(entry.group)}{end}:",
            f"  {name_ranks(ahead)}: {_describe_call(entry)}",
            f"  rank {culprit.rank}: nothing; it skipped a collective, or is held up {held_up}",
        ]
    return _Cause(lines + _first_other_line(ranks, culprits, {}), culprits) if culprits else None


def _crossed(ranks: Sequence[Rank]) -> _Cause | None:
    """Ranks that wait for each other in different groups."""
    firsts = {rank.rank: own[0][0] for rank in ranks if (own := unmatched(rank, ranks))}
    if not firsts:
        return None
    parting = _at_order(ranks, min(entry.order for entry in firsts.values()))
    culprits = minority(_places(parting)) or minority({rank: entry.group for rank, entry in parting.items()})
    lines = ["A collective was skipped or reordered. The ranks wait for each other in different groups:"]
    for side in sides({rank: (entry.group, entry.number) for rank, entry in firsts.items()}):
        lines.append(f"{_describe_side(side, firsts)}, in {_describe_group(firsts[side[0]].group)}")
    return _Cause(lines, culprits)
