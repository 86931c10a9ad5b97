"""Loads the bridge in a process of its own, which a bad flag may abort. That process runs this module."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping

import msgspec

from hpu_tp import bridge
from hpu_tp.bridge import State
from hpu_tp.checks.doctor.remark import Remark
from hpu_tp.version import is_emulated

_LOAD_SECONDS = 180


class LoadedBridge(msgspec.Struct, frozen=True):
    state: State = State.ABSENT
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

    loaded_by_torch = bridge.state() is not State.ABSENT
    bridge.load()
    return LoadedBridge(bridge.state(), is_emulated(bridge.version()), bridge.version(), loaded_by_torch)


def bridge_findings(loaded: LoadedBridge) -> list[Remark]:
    if loaded.error:
        remedy = "Correct any flag named here. Otherwise use the torch of Intel's container, which lazy mode needs."
        return [Remark("problem", "bridge-broken", f"The bridge does not load: {loaded.error}", remedy)]
    if loaded.state is State.ABSENT:
        reason = "Intel's habana_frameworks is not installed, so programs run on gloo and have no breaks to manage."
        return [Remark("note", "no-bridge", reason, "Use Intel's Gaudi container, or pass --emulate.")]
    return []


if __name__ == "__main__":
    os.write(int(sys.argv[1]), msgspec.json.encode(_load()))
