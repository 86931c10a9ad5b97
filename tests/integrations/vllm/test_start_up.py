"""Engines whose process loads hpu_tp before vllm-gaudi's plugins, and the bridge before the lazy-collectives flag."""

import contextlib
import importlib
import os
import time

import pytest

from hpu_tp.launch.scratch import scratch_folder
from tools.runner import inside
from tools.runner.engines import EngineSetup, Rig
from tools.runner.forks import ForkFailedError

FORKED = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}


def load_ours_first():
    importlib.import_module("vllm.engine.arg_utils")
    importlib.import_module("hpu_tp.integrations.vllm").register()
    inside.preload()


@pytest.fixture(scope="module")
def late_rig(rig):
    # With spawned workers in view, the script leaves the flag to vllm-gaudi, which sets it after importing the bridge.
    env = rig.env | {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", "HPU_TP_MODE": "safe", "HPU_TP_QK_NORM": "adaptive"}
    with scratch_folder("engines") as folder, contextlib.closing(Rig(folder, env, load_ours_first)) as late:
        yield late


@pytest.fixture(scope="module")
def without_graphs(late_rig):
    with contextlib.closing(late_rig.start(EngineSetup(env=FORKED, options={"enforce_eager": True}))) as served:
        yield served


def test_loading_first_changes_neither_vllm_gaudis_hooks_nor_ours(without_graphs):
    def inc_config(worker):
        from vllm.model_executor.model_loader import weight_utils

        return weight_utils.get_quantization_config("inc").__module__

    assert without_graphs.on_workers(inc_config) == ["vllm_gaudi.extension.quant"] * 2
    assert "for HpuMiniMaxM2ForCausalLM at TP=2." in without_graphs.log_line
    assert without_graphs.status["collectives"].on


def test_a_late_flag_does_not_stop_a_server_that_captures_nothing(without_graphs):
    def flag_and_state(worker):
        from hpu_tp import bridge

        return os.environ["PT_HPU_ENABLE_LAZY_COLLECTIVES"], bridge.state().name

    assert without_graphs.on_workers(flag_and_state) == [("true", "LAZY")] * 2
    assert without_graphs.generate().error < 1e-4


def test_a_late_flag_stops_every_rank_at_its_first_capture(late_rig):
    def refusing_ranks():
        lines = [line for line in served.log.splitlines() if "was set after habana_frameworks.torch" in line]
        return [rank for rank in (0, 1) if any(f"Worker_TP{rank}" in line for line in lines)]

    with contextlib.closing(late_rig.start(EngineSetup(env=FORKED))) as served:
        with pytest.raises(ForkFailedError):
            served.generate()
        deadline = time.monotonic() + 60  # The engine hears only from rank 0, and the other may be behind.
        while refusing_ranks() != [0, 1] and time.monotonic() < deadline:
            time.sleep(0.1)
        assert refusing_ranks() == [0, 1]
