"""Linears whose weights stay in FP8 blocks."""

from unittest import mock

import pytest
import torch

from tools.runner.checkpoints import TinyModel

IN_BLOCKS = {"tp": 1, "fp32": False, "model": TinyModel(fp8="block", layers=1)}
ENV = {"VLLM_HPU_FORCE_CHANNEL_FP8": "false"}


def with_and_without(worker):
    """One linear's reads of the device, and its result."""
    from hpu_tp.emulator import COUNTS

    linear = next(module for name, module in worker.model_runner.model.named_modules() if name.endswith("qkv_proj"))
    x = torch.randn(3, 256, dtype=torch.bfloat16).to("hpu")

    @torch.inference_mode()
    def run():
        before = COUNTS["blocking_reads"]
        result = linear.quant_method.apply(linear, x)
        return COUNTS["blocking_reads"] - before, result.tolist()

    ours = run()
    with mock.patch.dict(vars(linear), orig_M=linear._parameters["orig_M"], orig_N=linear._parameters["orig_N"]):
        return ours, run()


@pytest.mark.parametrize("lazy", [True, False], ids=["lazy", "compile"])
def test_a_linear_reads_nothing_from_the_device_and_gives_the_same_result(own_engine, lazy):
    served = own_engine(**IN_BLOCKS, lazy=lazy, env=ENV | {"VLLM_T_COMPILE_FULLGRAPH": "1"})
    ((ours, stock),) = served.on_workers(with_and_without)

    assert (ours[0], stock[0]) == (0, 2)
    assert ours[1] == stock[1]
    assert "2 block-FP8 linears no longer call .item()." in served.status["block_fp8_sizes"].why
    assert served.generate(new_tokens=2).error < 0.2  # In bf16. With a graph break, FULLGRAPH would raise.
