"""Loads the bridge in a process of its own, which runs this module: a flag that it cannot parse aborts it."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import msgspec

from hpu_tp import bridge, emulator

_LOAD_SECONDS = 180


class LoadedBridge(msgspec.Struct, frozen=True):
    state: bridge.State = bridge.State.ABSENT
    emulated: bool = False
    version: str | None = None
    loaded_by_torch: bool = False
    """Whether `import torch` alone loads the bridge."""
    error: str | None = None
    """Why the bridge did not load."""


def load_bridge(env: Mapping[str, str]) -> LoadedBridge:
    """The bridge as a process started with `env` gets it."""
    with tempfile.TemporaryFile() as answer:  # The bridge prints to standard output.
        command = [sys.executable, "-m", __name__, str(answer.fileno())]
        try:
            process = subprocess.run(
                command, env=env, capture_output=True, timeout=_LOAD_SECONDS, pass_fds=[answer.fileno()]
            )
        except subprocess.TimeoutExpired:
            return LoadedBridge(error=f"the import did not finish in {_LOAD_SECONDS} s")
        answer.seek(0)
        if data := answer.read():
            return msgspec.json.decode(data, type=LoadedBridge)
    last_words = process.stderr.decode(errors="replace").strip().splitlines()[-1:]
    return LoadedBridge(error="".join(last_words) or f"the import ended with status {process.returncode}")


def _load() -> LoadedBridge:
    if not bridge.installed():
        return LoadedBridge()
    import torch  # noqa: F401

    loaded_by_torch = bridge.state() is not bridge.State.ABSENT
    bridge.load()
    emulated = (
        Path(sys.modules["habana_frameworks.torch"].__file__ or "").resolve().is_relative_to(emulator.FACE.resolve())
    )
    return LoadedBridge(bridge.state(), emulated, bridge.version(), loaded_by_torch)


if __name__ == "__main__":
    os.write(int(sys.argv[1]), msgspec.json.encode(_load()))
