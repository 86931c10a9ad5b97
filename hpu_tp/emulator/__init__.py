"""A lazy "hpu" device on CPUs, behind the face of Intel's `habana_frameworks`."""

import collections
import os
from collections.abc import Mapping
from pathlib import Path

FACE = Path(__file__).parent / "face"
COUNTS: collections.Counter[str] = collections.Counter()
"""What this process's device has done so far. docs/emulator.md lists the keys."""


def environment(base: Mapping[str, str]) -> dict[str, str]:
    """`base`, changed so that a process started with it imports the emulator as `habana_frameworks`."""
    search_path = os.pathsep.join(filter(None, [str(FACE), base.get("PYTHONPATH")]))
    return {"PT_HPU_LAZY_MODE": "1", "PT_HPU_ENABLE_LAZY_COLLECTIVES": "true", **base, "PYTHONPATH": search_path}
