"""Every fault that the plugin corrects. `hpu-tp doctor` prints this table, and a test holds docs/vllm.md to it."""

from typing import NamedTuple


class Fault(NamedTuple):
    part: str
    """The name of the part that corrects it."""
    symptom: str
    releases: str
    """Those of vllm-gaudi that have the fault."""
    upstream: str
    """The report or the fix in vllm-project/vllm-gaudi, or "none known"."""
    until: str
    """When the correction can go."""


_MODEL_FAULTS: tuple[Fault, ...] = ()

_RUNNER_FAULTS: tuple[Fault, ...] = ()

FAULTS = _MODEL_FAULTS + _RUNNER_FAULTS
