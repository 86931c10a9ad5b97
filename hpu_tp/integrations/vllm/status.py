"""What the plugin does for one model: the mode in force, and each part, on or off, and why."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hpu_tp.integrations.vllm.hook_points import find
from hpu_tp.integrations.vllm.parts import Part
from hpu_tp.plans import gate
from hpu_tp.settings import Mode, Settings


class PartState(NamedTuple):
    on: bool
    why: str


def mode_in_force(settings: Settings) -> Mode:
    """`safe`, once a plan has turned out not to fit."""
    return "safe" if gate.misfit() else settings.mode


class Status:
    """It reads the parts whenever it is asked, since one may step aside while serving."""

    def __init__(
        self, settings: Settings, names: Sequence[str], parts: Sequence[Part], declined: Mapping[str, str]
    ) -> None:
        self.settings = settings
        self.names = names
        self._parts = {part.name: part for part in parts}
        self._declined = declined

    def mode(self) -> Mode:
        return mode_in_force(self.settings)

    def why_off(self, name: str) -> str | None:
        if name in self._declined:
            return self._declined[name]
        part = self._parts[name]
        return part.why_off or part.why_idle()

    def counts(self) -> dict[str, int]:
        return {name: count for part in self._parts.values() for name, count in part.counts().items()}

    def fallbacks(self) -> int:
        stepped_aside = sum(part.why_off is not None for part in self._parts.values())
        return stepped_aside + (self.mode() != self.settings.mode)

    def table(self, model: Any) -> str:
        """For the log. Every line names hpu_tp, so that a search finds them all."""
        mode = self.mode()
        reason = "" if mode == self.settings.mode else " (the plan does not fit)"
        size = find("vllm.distributed", "get_tp_group")().world_size
        lines = [f"hpu_tp: mode {mode}{reason}, for {type(model).__name__} at TP={size}."]
        width = max(map(len, self.names))
        for name in self.names:
            if why_off := self.why_off(name):
                lines.append(f"hpu_tp:   {name:{width}}  off  {why_off}")
            else:
                lines.append(f"hpu_tp:   {name:{width}}  on   {self._parts[name].describe()}")
        return "\n".join(lines)
