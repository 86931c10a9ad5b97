"""A copy of vllm-gaudi whose source differs everywhere, and whose values do not, must lose nothing."""

import contextlib
import subprocess
from pathlib import Path

import pytest

from hpu_tp.launch.scratch import scratch_folder
from tools.runner.checkpoints import TinyModel
from tools.runner.edited_copy import make_edited_copy
from tools.runner.engines import EMULATE_VLLM, EngineSetup, Rig
from tools.traffic.check import MODEL, OPTIONS, check
from tools.traffic.requests import make_requests


@pytest.fixture(scope="module")
def edited_rig(rig):
    found = subprocess.run([EMULATE_VLLM.with_name("upstream"), "vllm-gaudi"], capture_output=True, text=True)
    with scratch_folder("engines") as folder:
        make_edited_copy(Path(found.stdout.strip()), folder / "vllm-gaudi")
        with contextlib.closing(Rig(folder, {"HPU_EMULATOR_VLLM_GAUDI": str(folder / "vllm-gaudi")})) as edited:
            yield edited


def name_of_the_models_forward(worker):
    from vllm_gaudi.models.minimax_m2 import HpuMiniMaxM2Attention

    return HpuMiniMaxM2Attention.forward.__code__.co_name


def parts_that_are_on(served):
    return {name for name, state in served.status.items() if state.on}


@pytest.mark.parametrize("mode", ["safe", "auto"])
def test_the_same_answers_parts_and_launches(engine, edited_rig, mode):
    stock = engine(mode=mode)
    with contextlib.closing(edited_rig.start(EngineSetup(mode=mode))) as served:
        assert served.on_workers(name_of_the_models_forward) == ["around_forward"] * 2
        assert served.generate().error < 1e-4
        assert served.decode_step() == stock.decode_step()
        assert parts_that_are_on(served) == parts_that_are_on(stock)


def test_random_traffic_is_answered_rightly_and_no_part_steps_aside(edited_rig):
    with contextlib.closing(edited_rig.start(EngineSetup(mode="auto", model=MODEL, options=OPTIONS))) as served:
        faults, _ = check(served, make_requests(40, seed=1))

        assert faults == []
        assert "is now off" not in served.log


def test_block_fp8_linears_still_get_their_sizes(edited_rig):
    model, env = TinyModel(fp8="block", layers=1), {"VLLM_HPU_FORCE_CHANNEL_FP8": "false"}
    with contextlib.closing(edited_rig.start(EngineSetup(tp=1, fp32=False, model=model, env=env))) as served:
        assert served.status["block_fp8_sizes"].on
        assert served.generate(new_tokens=2).typical_error < 0.02  # bf16 alone gives about 0.005.
