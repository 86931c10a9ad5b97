"""A recording repeats an observed call. Making one proves where each of its values comes from."""

import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from hpu_tp.replay import flatten
from hpu_tp.replay.inputs import Inputs, NotReplayableError, held_by, thread_modes
from hpu_tp.replay.observe import Observation
from hpu_tp.replay.snapshots import MISSING, WHOLE, identical
from hpu_tp.replay.watch import SCALARS, SHARED

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Constant:
    """Equal only to a constant for the same object, or for an equal scalar."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Constant) or type(self.value) is not type(other.value):
            return False
        return self.value is other.value or (type(self.value) in SCALARS and self.value == other.value)


class Live(NamedTuple):
    position: int


class Built(NamedTuple):
    kind: Any
    keys: tuple[Hashable, ...] | None
    parts: tuple[Any, ...]


Source = int | Constant | Live | Built
"""An int is the position of one of the graph's results."""


class Write(NamedTuple):
    target: Constant | Live
    key: Hashable
    source: Source


class Constants:
    """A graph's arguments, with None for those that vary. Recordings with the same constants share one of these."""

    def __init__(self, arguments: list[Any]) -> None:
        self.arguments = arguments
        self.storages = {id(x.untyped_storage()): at for at, x in enumerate(arguments) if type(x) in _PLAIN}
        self._launches: dict[Hashable, flatten.Launch] = {}

    def launch(self, graph: Any, slots: flatten.Slots, numbers: flatten.Slots) -> flatten.Launch:
        if (key := (graph, slots, tuple(dict(numbers)), thread_modes())) not in self._launches:
            self._launches[key] = flatten.bind(graph, self.arguments, slots, numbers)
        return self._launches[key]


@dataclass(slots=True)
class Recording:
    graph: Any
    constants: Constants
    slots: flatten.Slots
    """Which live value each argument takes."""
    numbers: flatten.Slots
    """Sizes and other integers. The key or the watch holds what they come from."""
    output: Source
    writes: tuple[Write, ...]
    overlaps: tuple[tuple[int, int, int | None], ...]
    """Arguments that share memory, and how far apart they start. A graph that writes to one is compiled for that."""
    writes_shared: bool
    run: Callable[[Sequence[Any]], Any] | None = field(default=None, compare=False)
    """Once it is confirmed. Takes the live values of a call with the recording's key."""
    link: Any = field(default=None, compare=False)

    def confirm(self) -> None:
        launch = self.constants.launch(self.graph, self.slots, self.numbers)
        numbers, writes, output = self.numbers, self.writes, self.output
        parts = output.parts if isinstance(output, Built) and output.kind is tuple else ()
        pick = operator.itemgetter(*parts) if len(parts) > 1 and all(type(x) is int for x in parts) else None

        def run(values: Sequence[Any]) -> Any:
            results = launch(values, numbers)
            for target, key, source in writes:
                _store(_fetch(target, results, values), key, _fetch(source, results, values))
            return pick(results) if pick else _fetch(output, results, values)

        self.run = run

    def overlaps_as_recorded(self, values: Sequence[Any]) -> bool:
        live, held = {at: values[position] for at, position in self.slots}, self.constants.arguments
        return all(_distance(live[one], live.get(other, held[other])) == gap for one, other, gap in self.overlaps)


class Before:
    """What the containers that a call may write to held before it."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self.shared_places = inputs.watch.sections[SHARED].places
        places = self.shared_places + inputs.watch.sections[inputs.owner].places
        self.places = [(each, key, each.container.get(key, MISSING)) for each, key in places if key is not WHOLE]
        self.containers: list[tuple[int, Any, Any]] = [
            (position, value, dict(value) if isinstance(value, dict) else held_by(value))
            for position, value in enumerate(inputs.values)
            if not isinstance(value, torch.Tensor)
        ]

    def is_shared(self, target: Constant | Live) -> bool:
        if isinstance(target, Live):
            return target.position < self.inputs.shared_values
        return any(snapshot.container is target.value for snapshot, _ in self.shared_places)


def record(seen: Observation, before: Before, known: list[Constants]) -> Recording:
    """`known` are the constants of the layer's other recordings. New ones are added to them."""
    positions, arguments = before.inputs.positions, list(seen.arguments)
    slots = tuple((at, positions[ident]) for at, ident in enumerate(map(id, arguments)) if ident in positions)
    numbers = tuple((at, argument) for at, argument in enumerate(arguments) if type(argument) is int)
    for at, _ in slots + numbers:
        arguments[at] = None
    constants = next((each for each in known if identical(each.arguments, arguments)), None)
    if constants is None:
        for argument in arguments:
            if argument is not None and not before.inputs.watch.holds_still(argument, before.inputs.owner):
                raise NotReplayableError(f"its graph takes {_describe(argument)}, which it neither holds nor is given")
        known.append(constants := Constants(arguments))
    sources = _Sources(seen.results, before.inputs)
    output, writes = sources.of(seen.output), tuple(_writes(before, sources))
    if sources.unused:
        raise NotReplayableError("it keeps a result of its graph in a place that replay cannot see")
    overlaps = tuple(_overlaps(seen.arguments, slots, constants))
    writes_shared = any(before.is_shared(write.target) for write in writes)
    return Recording(seen.graph, constants, slots, numbers, output, writes, overlaps, writes_shared)


class _Sources:
    def __init__(self, results: Sequence[Any], inputs: Inputs) -> None:
        if not all(isinstance(result, torch.Tensor) for result in results):
            raise NotReplayableError("its graph computes a Python number")
        self._results = {id(result): position for position, result in enumerate(results)}
        self._inputs = inputs
        self._built: set[int] = set()
        self.unused = set(self._results)

    def of(self, value: Any) -> Source:
        ident, kind, inputs = id(value), type(value), self._inputs
        if ident in self._results:
            self.unused.discard(ident)
            return self._results[ident]
        if ident in inputs.positions:
            return Live(inputs.positions[ident])
        if kind in SCALARS or value is MISSING or inputs.watch.holds_still(value, inputs.owner):
            return Constant(value)
        if kind in (list, dict) and ident not in self._built:
            self._built.add(ident)  # Two copies would not be one list.
            return Built(kind, tuple(value) if kind is dict else None, tuple(map(self.of, held_by(value))))
        if kind in (tuple, torch.Size) or (isinstance(value, tuple) and hasattr(value, "_fields")):
            return Built(kind, None, tuple(map(self.of, value)))
        raise NotReplayableError(f"it returns or keeps {_describe(value)}, which is not a result of its graph")


def _writes(before: Before, sources: _Sources) -> Iterator[Write]:
    for snapshot, key, old in before.places:
        if (new := snapshot.container.get(key, MISSING)) is not old:
            if not snapshot.writable:
                raise NotReplayableError(f"it sets {snapshot.describe(key)}")
            yield Write(Constant(snapshot.container), key, sources.of(new))
    for position, container, old in before.containers:
        if isinstance(container, dict):
            for key in dict.fromkeys(itertools.chain(old, container)):
                if (new := container.get(key, MISSING)) is not old.get(key, MISSING):
                    yield Write(Live(position), key, sources.of(new))
        elif not identical(held_by(container), old):
            if type(container) is not list:
                raise NotReplayableError(f"it changes {_describe(container)}")
            yield Write(Live(position), WHOLE, sources.of(tuple(container)))


def _overlaps(
    arguments: Sequence[Any], slots: Sequence[tuple[int, int]], constants: Constants
) -> Iterator[tuple[int, int, int | None]]:
    live: dict[int, int] = {}
    for at, _ in slots:
        if type(arguments[at]) in _PLAIN:
            storage = id(arguments[at].untyped_storage())
            if (other := live.setdefault(storage, constants.storages.get(storage, at))) != at:
                yield at, other, _distance(arguments[at], arguments[other])


def _distance(one: torch.Tensor, other: torch.Tensor) -> int | None:
    if one.untyped_storage() is not other.untyped_storage():
        return None
    return int(other.storage_offset() - one.storage_offset())


def _fetch(source: Source, results: Sequence[Any], values: Sequence[Any]) -> Any:
    if isinstance(source, int):
        return results[source]
    if isinstance(source, Constant):
        return source.value
    if isinstance(source, Live):
        return values[source.position]
    parts = [_fetch(part, results, values) for part in source.parts]
    if source.keys is not None:
        return dict(zip(source.keys, parts, strict=True))
    return source.kind(*parts) if hasattr(source.kind, "_fields") else source.kind(parts)


def _store(container: Any, key: Hashable, value: Any) -> None:
    if key is WHOLE:
        container[:] = value
    elif value is MISSING:
        del container[key]
    else:
        container[key] = value


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"
