"""Other releases of vLLM, each in a folder that goes on PYTHONPATH ahead of the tests' environment."""

import contextlib
import hashlib
import subprocess
import sys
import zipfile
from pathlib import Path

from hpu_tp.errors import InputError
from hpu_tp.launch.scratch import scratch_folder

_STORE = Path(__file__).parents[2] / ".venv-upstream"
_SECONDS = 1800


def unpacked(requirement: str) -> Path:
    """One wheel from pip's index, without its dependencies and without vLLM's CUDA libraries."""
    folder = _STORE / f"wheel-{hashlib.sha256(requirement.encode()).hexdigest()[:12]}"
    if folder.is_dir():
        return folder
    print(f"Downloading {requirement}", file=sys.stderr, flush=True)
    _STORE.mkdir(exist_ok=True)
    with scratch_folder("wheel", inside=_STORE) as scratch:
        download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", f"--dest={scratch}", "--", requirement]
        done = subprocess.run(
            [sys.executable, "-m", "pip", *download], capture_output=True, text=True, timeout=_SECONDS
        )
        if done.returncode:
            last_words = "".join(done.stderr.strip().splitlines()[-1:])
            raise InputError(f"cannot download {requirement!r} ({last_words}): name a release that has a wheel")
        with zipfile.ZipFile(next(scratch.glob("*.whl"))) as wheel:
            names = [name for name in wheel.namelist() if not (name.startswith("vllm/") and name.endswith(".so"))]
            wheel.extractall(scratch / "site", names)
        with contextlib.suppress(OSError):  # Another run may have been first.
            (scratch / "site").rename(folder)
    return folder
