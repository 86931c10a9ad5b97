"""What the plugin does for one model: the mode in force, and each part, on or off, and why."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hpu_tp.integrations.vllm import communicator
from hpu_tp.integrations.vllm.hook_points import find
from hpu_tp.integrations.vllm.parts import Part
from hpu_tp.settings import Settings


class PartState(NamedTuple):
    on: bool
    why: str


class Status:
    """It reads the parts whenever it is asked, since one may step aside while serving."""

    def __init__(
        self, settings: Settings, model: Any, names: Sequence[str], parts: Sequence[Part], declined: Mapping[str, str]
    ) -> None:
        self._settings = settings
        self._model_name = type(model).__name__
        self._names = names
        self._parts = {part.name: part for part in parts}
        self._declined = declined

    def why_off(self, name: str) -> str | None:
        if name in self._declined:
            return self._declined[name]
        return self._parts[name].why_off

    def states(self) -> dict[str, PartState]:
        states = {}
        for name in self._names:
            if reason := self.why_off(name):
                states[name] = PartState(False, reason)
            else:
                states[name] = PartState(True, self._parts[name].describe())
        return states

    def table(self) -> str:
        """For the log. Every line names hpu_tp, so that a search finds them all."""
        mode = communicator.mode_in_force(self._settings)
        reason = "" if mode == self._settings.mode else " (the plan does not fit)"
        size = find("vllm.distributed", "get_tp_group")().world_size
        lines = [f"hpu_tp: mode {mode}{reason}, for {self._model_name} at TP={size}."]
        width = max(map(len, self._names))
        for name, state in self.states().items():
            word = "on" if state.on else "off"
            lines.append(f"hpu_tp:   {name:{width}}  {word:3}  {state.why}".rstrip())
        return "\n".join(lines)
