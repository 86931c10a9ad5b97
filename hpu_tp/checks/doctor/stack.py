"""What the doctor learns about the machine, and the form of its findings.

The bridge is loaded in a process of its own, which runs this module: a flag that it cannot parse aborts it.
"""

import importlib.metadata
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import msgspec

from hpu_tp import bridge, emulator

_LOAD_SECONDS = 180


class Finding(msgspec.Struct, frozen=True):
    severity: Literal["problem", "note"]
    rule: str
    reason: str
    remedy: str


class Stack(msgspec.Struct, frozen=True):
    state: bridge.State = bridge.State.ABSENT
    emulated: bool = False
    version: str | None = None
    loaded_by_torch: bool = False
    """Whether `import torch` alone loads the bridge."""
    error: str | None = None
    """Why the bridge did not load."""


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def load_stack(env: Mapping[str, str]) -> Stack:
    """The bridge as a process started with `env` gets it."""
    with tempfile.NamedTemporaryFile() as answer:  # The bridge prints to standard output.
        try:
            process = subprocess.run(
                [sys.executable, "-m", __name__, answer.name], env=env, capture_output=True, timeout=_LOAD_SECONDS
            )
        except subprocess.TimeoutExpired:
            return Stack(error=f"the import did not finish in {_LOAD_SECONDS} s")
        if data := answer.read():
            return msgspec.json.decode(data, type=Stack)
    last_words = process.stderr.decode(errors="replace").strip().splitlines()[-1:]
    return Stack(error="".join(last_words) or f"the import ended with status {process.returncode}")


def _load() -> Stack:
    if not bridge.installed():
        return Stack()
    import torch  # noqa: F401

    loaded_by_torch = bridge.state() is not bridge.State.ABSENT
    bridge.load()
    emulated = (
        Path(sys.modules["habana_frameworks.torch"].__file__ or "").resolve().is_relative_to(emulator.FACE.resolve())
    )
    return Stack(bridge.state(), emulated, bridge.version(), loaded_by_torch)


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(msgspec.json.encode(_load()))
