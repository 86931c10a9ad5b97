"""Whole engines of vllm-gaudi on the emulator, shared between test files. scripts/test-vllm runs these tests.

This process imports neither vLLM nor the emulator: import them inside the functions that you send to an engine.
"""

import os
import subprocess

import pytest

from hpu_tp.launch.scratch import scratch_folder
from tools.runner.engines import EMULATE_VLLM, EngineSetup, Rig

MOST_ENGINES = 16
running = {}


@pytest.fixture(scope="session")
def rig():
    found = subprocess.run([EMULATE_VLLM.with_name("upstream"), "vllm-gaudi"], capture_output=True, text=True)
    if found.returncode:
        stop = pytest.fail if os.environ.get("HPU_UPSTREAM_REQUIRED") else pytest.skip
        stop(f"there is no source of vllm-gaudi to test with. {found.stderr.strip()}")
    with scratch_folder("engines") as folder:
        rig = Rig(folder, {})
        yield rig
        rig.close()


@pytest.fixture(scope="session")
def engine(rig):
    """Call it with fields of EngineSetup. Tests that ask for the same share one engine, so leave it as you found it."""

    def shared(**fields):
        setup = EngineSetup(**fields)
        key = repr(setup)
        running[key] = running.pop(key, None) or rig.start(setup)
        if len(running) > MOST_ENGINES:
            running.pop(next(iter(running))).close()
        return running[key]

    return shared


@pytest.fixture(autouse=True)
def pause_shared_engines():
    yield
    for each in running.values():
        each.pause()


@pytest.fixture
def own_engine(rig):
    """Like `engine`, for one that ends with the test. `prepare` runs in it before vLLM loads its plugins."""
    started = []

    def start(prepare=None, **fields):
        started.append(rig.start(EngineSetup(**fields), prepare))
        return started[-1]

    yield start
    for each in started:
        each.close()
