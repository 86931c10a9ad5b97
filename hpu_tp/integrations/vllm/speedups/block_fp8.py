"""Reads the sizes of block-FP8 weights once, where vllm-gaudi reads two from the device in each call of a linear."""

import functools
from typing import Any

from torch import Tensor, nn

from hpu_tp.integrations.vllm.hook_points import find
from hpu_tp.integrations.vllm.known_source import require_known
from hpu_tp.integrations.vllm.parts import Part


class BlockFp8Sizes(Part):
    name = "block_fp8_sizes"
    subject = "the .item() calls of block-FP8 linears"
    adapts_drafts = True
    _linears = 0

    def after_loading(self) -> None:
        # The runner gives a layer these only if it leaves the weight in blocks.
        linears = [module for module in self.model.modules() if hasattr(module, "orig_M") and hasattr(module, "orig_N")]
        if linears:
            _use_known_sizes()
        for linear in linears:
            vars(linear)["hpu_tp_sizes"] = _Size(linear.orig_M), _Size(linear.orig_N)
        self._linears = len(linears)

    def describe(self) -> str:
        return f"{self._linears} block-FP8 linears no longer call .item()." if self._linears else ""


class _Size:
    """Answers `.data.item()` as the parameter would, which stays as it is."""

    def __init__(self, parameter: Any) -> None:
        self._value = int(parameter.item())

    @property
    def data(self) -> "_Size":
        return self

    def item(self) -> int:
        return self._value


@functools.cache
def _use_known_sizes() -> None:
    ops = find("vllm_gaudi.extension", "ops")
    stock = require_known(ops, "apply_block_fp8_linear_hpu", "4d183345")
    multiply = require_known(ops, "apply_block_fp8_linear_hpu_dequant", "af721e64")

    def apply(
        input: Tensor,
        layer: nn.Module,
        block_size: list[int],
        bias: Tensor | None = None,
        do_unpad: bool = False,
        force_channel_fp8: bool = False,
    ) -> Tensor:
        sizes = getattr(layer, "hpu_tp_sizes", None)
        if force_channel_fp8 or sizes is None:
            return stock(input, layer, block_size, bias, do_unpad, force_channel_fp8)
        return multiply(input, layer.weight, block_size, layer.weight_scale_inv, None, bias, *sizes, do_unpad)

    ops.apply_block_fp8_linear_hpu = apply
