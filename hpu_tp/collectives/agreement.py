"""The ranks of a group compare their settings through its store, which unlike a collective cannot leave them stuck."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import msgspec
import torch.distributed as dist
from msgspec import Struct

from hpu_tp.collectives.transport import has_peers
from hpu_tp.errors import HpuTpError, InputError, name_ranks
from hpu_tp.plans.fit import shared_settings
from hpu_tp.settings import PREFIX, Settings
from hpu_tp.version import VERSION

_LONGEST_PAUSE_SECONDS = 0.05
_FAREWELL_SECONDS = 5.0


class Statement(Struct, frozen=True):
    """`facts` must be equal on all ranks. One `refusal` stops them all, and one `misfit` turns the plan off for all.

    One `late_flag` stops them all at the first collective that they capture.
    """

    facts: dict[str, str]
    refusal: str | None = None
    misfit: str | None = None
    late_flag: str | None = None


def shared_facts(settings: Settings, plan_digest: str | None) -> dict[str, str]:
    variables = {f"{name}=": value for name, value in shared_settings(settings).items()}
    return {"hpu_tp ": VERSION, **variables, f"{PREFIX}STRICT=": str(settings.strict), "plan ": plan_digest or "none"}


def world_ranks(group: dist.ProcessGroup) -> list[int]:
    """A group that was built directly, without torch.distributed's registry, is its own world."""
    return list(dist.distributed_c10d._world.pg_group_ranks.get(group) or range(group.size()))


def agree(group: dist.ProcessGroup, statement: Statement, seconds: float) -> Statement:
    """The group's statement, with any rank's objections. All ranks that arrive raise alike, or none does."""
    if not has_peers(group):
        if statement.refusal:
            raise InputError(statement.refusal)
        return statement
    names = world_ranks(group)
    statements = _exchange(group, statement, seconds, names)
    if refusal := _first_objection([each.refusal for each in statements], names):
        raise InputError(refusal)
    for label in dict.fromkeys(label for each in statements for label in each.facts):
        holders = defaultdict(list)
        for name, each in zip(names, statements, strict=True):
            holders[each.facts.get(label, "(unknown)")].append(name)
        if len(holders) > 1:
            sides = sorted(holders.items(), key=lambda side: len(side[1]))
            told = "; ".join(f"{label}{value} on {name_ranks(ranks)}" for value, ranks in sides)
            raise HpuTpError(f"the ranks disagree ({told}): give every rank the same hpu_tp, settings and plan")
    return Statement(
        statement.facts,
        misfit=_first_objection([each.misfit for each in statements], names),
        late_flag=_first_objection([each.late_flag for each in statements], names),
    )


def _exchange(group: dist.ProcessGroup, statement: Statement, seconds: float, names: list[int]) -> list[Statement]:
    registered = dist.distributed_c10d._world.pg_map.get(group)
    if not registered and not hasattr(group, "get_group_store"):
        raise InputError("this torch hides the store of a group built directly: use torch.distributed.new_group")
    store = registered[1] if registered else group.get_group_store()
    # A rank's nth Communicator on this group meets the nth of each other rank.
    meeting = f"hpu_tp/meeting/{store.add(f'hpu_tp/meetings/{group.rank()}', 1)}"
    keys = [f"{meeting}/{rank}" for rank in range(len(names))]
    store.set(keys[group.rank()], msgspec.json.encode(statement).decode())
    _poll(lambda: store.check(keys) or store.check([f"{meeting}/absent"]), seconds)

    # The first rank to decide does so for all. Otherwise a latecomer would go on to wait for ranks that have left.
    noticed = [name for name, key in zip(names, keys, strict=True) if not store.check([key])]
    decided = store.compare_set(f"{meeting}/absent", "", msgspec.json.encode(noticed).decode())
    absent = msgspec.json.decode(decided, type=list[int])
    statements = [] if absent else [msgspec.json.decode(store.get(key), type=Statement) for key in keys]

    store.add(f"{meeting}/informed", 1)
    if names[group.rank()] == 0:  # It may host the store, which must outlive the others' reading.
        _poll(lambda: store.add(f"{meeting}/informed", 0) >= len(names) - len(absent), _FAREWELL_SECONDS)
    if absent:
        raise HpuTpError(
            f"{name_ranks(absent)} did not make an hpu_tp.Communicator within {seconds:g} s of the others: "
            f"load hpu_tp with the same settings on every rank, or raise {PREFIX}START_TIMEOUT"
        )
    return statements


def _poll(is_done: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    pause = 0.0005
    while not is_done() and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _first_objection(objections: Sequence[str | None], names: Sequence[int]) -> str | None:
    first = next(filter(None, objections), None)
    ranks = [name for name, objection in zip(names, objections, strict=True) if objection == first]
    if first is None or len(ranks) == len(names):
        return first
    return f"on {name_ranks(ranks)}, {first}"
