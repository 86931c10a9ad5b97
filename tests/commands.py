"""Runs commands as a user's shell would, with this environment's programs on the path."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]


def finished(*command, cwd=None):
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, timeout=280)


def output_of(*command, cwd=None):
    done = finished(*command, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def layered_environment(folder):
    """Makes a virtual environment that sees this one's packages, and returns its own folder of packages."""
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "existing.pth").write_text(sysconfig.get_path("purelib"))
    return packages
