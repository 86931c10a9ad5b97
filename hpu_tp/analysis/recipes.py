"""Tells which launches need a new recipe and which calls a new HPU graph, and what differed from the last time."""

from collections.abc import Hashable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from hpu_tp.analysis import events as ev
from hpu_tp.analysis.memory import Access, Buffer, Op, access

_MOST_DIFFERENCES = 3


class Miss(NamedTuple):
    """`earlier` is the like of it that was there already, if there was one."""

    later: Access
    earlier: Access | None = None


class _RecipeOp(NamedTuple):
    use: Access
    form: ev.FormId | tuple[str, ...]
    views: tuple[ev.FormId, ...]


class Caches:
    def __init__(self, forms: Sequence[tuple[str, ...]]) -> None:
        self._forms = forms
        self._recipes: set[int] = set()
        self._last_recipe: dict[int, list[_RecipeOp]] = {}  # By the ops and their lines.
        self._last_capture: dict[int, ev.GraphCall] = {}

    def new_recipe(self, ops: list[Op]) -> Miss | None:
        """A launch of collectives alone has no recipe."""
        key = _structure(ops)
        if key in self._recipes or not any(op.computes for op in ops):
            return None
        self._recipes.add(key)
        nodes = [
            _RecipeOp(access(op.event), _form(op.event), tuple(tensor.form for tensor in op.operands)) for op in ops
        ]
        outline = hash(tuple(node.use for node in nodes))
        before, self._last_recipe[outline] = self._last_recipe.get(outline, []), nodes
        for old, new in zip(before, nodes, strict=False):
            if old != new:
                return Miss(self._described(new, old), self._described(old, new))
        return Miss(nodes[0].use)

    def new_capture(self, call: ev.GraphCall) -> Miss:
        before, self._last_capture[call.function] = self._last_capture.get(call.function), call
        if before is None:
            return Miss(Access("capture", call.at))
        what = difference(self._forms[before.form], self._forms[call.form])
        what = what or "like arguments, after the cache was cleared or a view's base changed"
        return Miss(Access(f"capture with {what}", call.at), Access("capture", before.at))

    def _described(self, node: _RecipeOp, other: _RecipeOp) -> Access:
        form = self._forms[node.form] if isinstance(node.form, int) else node.form
        views = [self._forms[mine] for mine, theirs in zip(node.views, other.views, strict=False) if mine != theirs]
        text = f"{node.use.what}({', '.join(form[1:])})"
        if views and node.form == other.form:
            text += f" on {views[0][0]}({', '.join(views[0][1:])})" if views[0] else " on a tensor that is no view"
        return Access(text, node.use.at)


def difference(old: Sequence[str], new: Sequence[str]) -> str:
    """Between two calls of one function."""
    found = [
        f"{now} instead of {was.partition(' = ')[2] or was}"
        for was, now in zip_longest(old, new, fillvalue="nothing")
        if was != now
    ]
    more = len(found) - _MOST_DIFFERENCES
    return "; ".join(found[:_MOST_DIFFERENCES]) + (f"; and {more} more" if more > 0 else "")


def _form(event: ev.Compute | ev.Collective | ev.Sync) -> ev.FormId | tuple[str, ...]:
    if isinstance(event, ev.Compute):
        return event.form
    return (event.kind, f"{event.dtype}{list(event.shape)}") if isinstance(event, ev.Collective) else (event.cause,)


def _structure(ops: list[Op]) -> int:
    """Equal for launches that differ only in their addresses."""
    numbers: dict[Buffer, int] = {}
    parts: list[Hashable] = []
    for op in ops:
        parts.append(_form(op.event))
        for tensor in op.operands:
            parts += numbers.setdefault(tensor.buffer, len(numbers)), tensor.geometry
        for buffer in op.outputs:
            numbers.setdefault(buffer, len(numbers))
    return hash(tuple(parts))
