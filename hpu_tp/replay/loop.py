"""A short cut through a loop that only hands each layer's results to the next.

There, one replayed call implies the key of the next, if that is given the very tensors that the first took or returned.
"""

from collections.abc import Callable, Sequence
from operator import is_, itemgetter
from typing import Any, NamedTuple

from torch import nn

from hpu_tp.replay.inputs import Inputs
from hpu_tp.replay.layers import Layer
from hpu_tp.replay.recording import Recording
from hpu_tp.replay.snapshots import MISSING, WHOLE
from hpu_tp.replay.watch import SCALARS, forward_hooks


class _Link(NamedTuple):
    """From one recording to the next. Its getters pick from the first call's live values, a spare, and its output."""

    layer: Layer
    arity: int
    arguments: Callable[[Sequence[Any]], tuple[Any, ...]]
    values: Callable[[Sequence[Any]], tuple[Any, ...]]
    places: list[tuple[dict[Any, Any], Any, Any]]
    recording: Recording


class Loop:
    """During a step, the attribute `name` of `owner` is a plain list of short cuts. Its modules stay where they are."""

    def __init__(self, owner: nn.Module, name: str) -> None:
        self._owner, self._name = owner, name
        self._short_cuts: dict[nn.Module, Callable[..., Any]] = {}
        self.calls = self._epoch = 0
        self.last: tuple[Recording, tuple[Any, ...]] | None = None
        """If the step's last call was replayed: its recording, and what links pick from."""

    def serve(self, layers: Sequence[Layer]) -> None:
        listed = set(getattr(self._owner, self._name))
        self._short_cuts = {layer.module: self._short_cut(layer) for layer in layers if layer.module in listed}

    def enter(self, epoch: int) -> None:
        self._epoch = epoch
        modules = getattr(self._owner, self._name)
        vars(self._owner)[self._name] = list(map(self._short_cuts.get, modules, modules))

    def leave(self) -> int:
        """Returns how many calls took the short cut."""
        vars(self._owner).pop(self._name, None)
        calls, self.calls, self.last = self.calls, 0, None
        return calls

    def _short_cut(self, layer: Layer) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if self.last and (link := self.last[0].link) and not kwargs:
                follower, arity, arguments, pick_values, places, recording = link
                pool = self.last[1]
                due = follower is layer and layer.audited == self._epoch and layer.verdict.replayed
                if due and len(args) == arity and all(map(is_, args, arguments(pool))):
                    for container, key, value in places:
                        if container.get(key, MISSING) is not value:
                            break
                    else:
                        values = pick_values(pool)
                        output = recording.run(values)
                        self.last = recording, values + (output if type(output) is tuple else (output,))
                        self.calls += 1
                        return output
            return layer.module(*args, **kwargs)

        return call

    def follow(
        self, previous: Any, layer: Layer, args: Sequence[Any] | None, inputs: Inputs, recording: Recording, output: Any
    ) -> None:
        """Learns from a call that was replayed by its key. `previous` is what `last` was before it."""
        if recording.writes_shared:
            return
        self.last = recording, (*inputs.values, None, *(output if type(output) is tuple else (output,)))
        if previous and args and not recording.overlaps and layer.module in self._short_cuts:
            previous[0].link = _link(previous[1], layer, args, inputs, recording)


def _link(pool: Sequence[Any], layer: Layer, args: Sequence[Any], inputs: Inputs, recording: Recording) -> _Link | None:
    positions = {id(value): position for position, value in enumerate(pool) if type(value) not in SCALARS}
    own = inputs.values[inputs.shared_values :]
    if not all(id(value) in positions for value in (*args, *own)) or not set(map(id, own)) <= set(map(id, args)):
        return None
    section = inputs.watch.sections[inputs.owner]
    if any(key is WHOLE for _, key in section.places) or recording.writes:
        return None
    held = section.read_places()
    if any(type(value) not in SCALARS and value is not MISSING for value in held):
        return None
    if any(forward_hooks(layer.module) + forward_hooks(nn.modules.module)):  # The short cut would skip them.
        return None
    # A spare index makes each getter return a tuple.
    arguments, values = (itemgetter(*(positions[id(x)] for x in part), 0) for part in (args, inputs.values))
    places = [(snapshot.container, key, value) for (snapshot, key), value in zip(section.places, held, strict=True)]
    return _Link(layer, len(args), arguments, values, places, recording)
