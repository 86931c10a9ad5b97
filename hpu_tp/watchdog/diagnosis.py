"""Finds the rank that fell out of step, and says so in plain text, which goes to server logs as well as to terminals.

When one rank goes wrong all stall or die, so causes are tried root first.
"""

import re
import signal
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

from hpu_tp.analysis.disagreements import minority, sides, signature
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
_FALLOUT = re.compile(
    r"gloo|hccl|connection (closed|reset)|broken pipe|Dist\w*Error|^HpuTpError: .*broadcast_dict", re.IGNORECASE
)

Calls = dict[int, tuple[Group, Entry]]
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
        verdict = f"{_name_ranks(cause.culprits)} {cause.verb}" if cause.culprits else "the ranks disagree"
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
        lines += [f"    {_describe_entry(rank, entry)}" for entry in rank.record.entries[-_SHOWN_ENTRIES:]]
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


def _describe_entry(rank: Rank, entry: Entry) -> str:
    number = f" #{entry.number}" if entry.number else ""
    return f"group {rank.group_of(entry).name}{number}: {_describe_call(entry)} ({_STAGES[entry.stage]})"


def _name_ranks(numbers: Iterable[int]) -> str:
    listed = sorted(numbers)
    return ("rank " if len(listed) == 1 else "ranks ") + ", ".join(map(str, listed))


def _describe_call(entry: Entry) -> str:
    operand = f" {entry.dtype}{list(entry.shape)}" if entry.dtype else ""
    return f"{entry.kind}{operand} at {entry.site}"


def _describe_group(group: Group) -> str:
    return f"{group.backend} group {group.name} ({_name_ranks(group.members)})"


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
    counts = [{peer.rank: peer.count(g) for peer in ranks if peer.rank in g.members} for g in rank.record.groups]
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
    crashed = [rank for rank in ranks if (not _FALLOUT.search(rank.error) if rank.error else (rank.status or 0) > 0)]
    return _blame(crashed, _describe_end, "failed")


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
                found[rank.group_of(entry), entry.number][rank.rank] = (rank.group_of(entry), entry)
    return sorted(found.values(), key=lambda calls: max(entry.time for _, entry in calls.values()))


def _signature(group: Group, entry: Entry) -> Hashable:
    return signature(entry.kind, entry.dtype, entry.shape)


def _place(group: Group, entry: Entry) -> Hashable:
    """What is equal on ranks that are at the same point of the same program, even in different groups."""
    return entry.kind, entry.site, group.backend, len(group.members)


def _sides(calls: Calls, key: Callable[[Group, Entry], Hashable]) -> list[list[int]]:
    return sides({rank: key(*call) for rank, call in calls.items()})


def _minority(calls: Calls, key: Callable[[Group, Entry], Hashable]) -> set[int]:
    return minority({rank: key(*call) for rank, call in calls.items()})


def _at_order(ranks: Sequence[Rank], order: int) -> Calls:
    return {r.rank: (r.group_of(entry), entry) for r in ranks for entry in r.record.entries if entry.order == order}


def find_mismatch(ranks: Sequence[Rank]) -> _Cause | None:
    calls = next((calls for calls in _collectives(ranks) if len(_sides(calls, _signature)) > 1), None)
    if not calls:
        return None
    group, first = next(iter(calls.values()))
    # In a tie, as in any group of two, the ranks of the other groups show what the program does at this point.
    witnesses = {r: c for r, c in _at_order(ranks, first.order).items() if len(c[0].members) == len(group.members)}
    culprits = _minority(calls, _signature) or _minority(witnesses | calls, _signature) & set(calls)
    same_call = len({(entry.kind, entry.site) for _, entry in calls.values()}) == 1
    what = "The same call has another shape or dtype" if same_call else "A collective was skipped, added or reordered"
    lines = [f"{what}. The ranks disagree on collective {first.number} of {_describe_group(group)}:"]
    lines += [f"  {_name_ranks(side)}: {_describe_call(calls[side[0]][1])}" for side in _sides(calls, _signature)]
    return _Cause(lines + _first_other_line(ranks, culprits, calls), culprits)


def _first_other_line(ranks: Sequence[Rank], culprits: set[int], noticed: Calls) -> list[str]:
    """Among collectives of one shape, a skipped one is noticed late. The source lines show where it happened."""
    for calls in _collectives(ranks):
        if calls == noticed:
            break
        parties = _sides(calls, _place)
        if len(parties) == 2 and culprits in map(set, parties):
            number = calls[parties[0][0]][1].number
            places = [f"  {_name_ranks(side)}: {_describe_call(calls[side[0]][1])}" for side in parties]
            return [f"Their source lines first differ at collective {number}:", *places]
    return []


def _unlaunched(ranks: Sequence[Rank]) -> _Cause | None:
    by_number = {rank.rank: rank for rank in ranks}

    def held_back(rank: Rank, entry: Entry) -> bool:
        reads_a_value = rank.waits_for_device and not rank.in_collective
        return entry.stage == Stage.DROPPED or (entry.stage == Stage.RETURNED and not reads_a_value)

    for calls in _collectives(ranks):
        group, entry = next(iter(calls.values()))
        late = [rank for rank, (_, own) in calls.items() if group.lazy and held_back(by_number[rank], own)]
        if late and len(late) < len(calls):
            dropped = calls[late[0]][1].stage == Stage.DROPPED
            why = "released its result and its Work before any break" if dropped else "reached no break after it"
            lines = (
                f"Collective {entry.number} of {_describe_group(group)} was issued but never launched:",
                f"  {_name_ranks(late)}: {_describe_call(calls[late[0]][1])}; {why}. Call wait() on its Work.",
                f"  {_name_ranks(set(calls) - set(late))}: launched it",
            )
            return _Cause(lines, late)
    return None


def _behind(ranks: Sequence[Rank]) -> _Cause | None:
    """The ranks that others wait for, and that wait for nobody."""
    waits = {rank.rank: unmatched(rank, ranks) for rank in ranks}
    culprits = {peer for own in waits.values() for _, peers in own for peer in peers if not waits[peer]}
    lines = []
    for culprit in (rank for rank in ranks if rank.rank in culprits):
        awaited = ((rank, entry) for rank in ranks for entry, peers in waits[rank.rank] if culprit.rank in peers)
        waiter, entry = min(awaited, key=lambda found: found[1].time)
        group = waiter.group_of(entry)
        ahead = [rank.rank for rank in ranks if rank.count(group) >= entry.number]
        end = "" if culprit.alive and not culprit.error else f", and {_describe_end(culprit)}"
        held_up = "waiting for its device" if culprit.waits_for_device else "before this one"
        lines += [
            f"rank {culprit.rank} has not issued collective {entry.number} of {_describe_group(group)}{end}:",
            f"  {_name_ranks(ahead)}: {_describe_call(entry)}",
            f"  rank {culprit.rank}: nothing; it skipped a collective, or is held up {held_up}",
        ]
    return _Cause(lines + _first_other_line(ranks, culprits, {}), culprits) if culprits else None


def _crossed(ranks: Sequence[Rank]) -> _Cause | None:
    """Ranks that wait for each other in different groups."""
    firsts = {rank.rank: (rank.group_of(own[0][0]), own[0][0]) for rank in ranks if (own := unmatched(rank, ranks))}
    if not firsts:
        return None
    parting = _at_order(ranks, min(entry.order for _, entry in firsts.values()))
    culprits = _minority(parting, _place) or _minority(parting, lambda group, _: group)
    lines = ["A collective was skipped or reordered. The ranks wait for each other in different groups:"]
    for side in _sides(firsts, lambda group, entry: (group, entry.number)):
        group, entry = firsts[side[0]]
        lines.append(f"  {_name_ranks(side)}: {_describe_call(entry)}, in {_describe_group(group)}")
    return _Cause(lines, culprits)
