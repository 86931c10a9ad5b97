"""Reads the sizes of block-FP8 weights once, where vllm-gaudi reads two from the device in each call of a linear."""

from typing import Any

import torch
from torch import Tensor

from hpu_tp.integrations.vllm import probing
from hpu_tp.integrations.vllm.hook_points import DeclinedError
from hpu_tp.integrations.vllm.parts import Part

_SIZES = ("orig_M", "orig_N")


class BlockFp8Sizes(Part):
    """The runner's code stays. Each size gets a stand-in, which hides the parameter from that code alone."""

    name = "block_fp8_sizes"
    adapts_drafts = True

    def after_loading(self) -> None:
        # The runner gives a layer these parameters only if it leaves the weight in blocks.
        linears = [module for module in self.model.modules() if set(_SIZES) <= module._parameters.keys()]
        if not linears:
            raise DeclinedError("no linear keeps its FP8 weight in blocks")
        self._sizes = {linear: {name: _Size(getattr(linear, name)) for name in _SIZES} for linear in linears}
        try:
            expected = self._product(linears[0])
            self._hide_parameters()
            if not torch.equal(self._product(linears[0]), expected):
                raise ValueError("it gives another result")
        except Exception as error:
            self._show_parameters()
            raise DeclinedError(f"a linear does not run with known sizes ({probing.first_line(error)})") from error

    def before_reloading(self) -> None:
        self._show_parameters()

    def after_reloading(self) -> None:
        self._hide_parameters()

    def describe(self) -> str:
        return f"{len(self._sizes)} block-FP8 linears no longer call .item()."

    def _hide_parameters(self) -> None:
        for linear, sizes in self._sizes.items():
            vars(linear).update(sizes)

    def _show_parameters(self) -> None:
        for linear in self._sizes:
            for name in _SIZES:
                vars(linear).pop(name, None)

    def _product(self, linear: Any) -> Tensor:
        x = probing.noise(4, self._sizes[linear]["orig_N"].item()).to(self.vllm_config.model_config.dtype)
        with probing.undisturbed(linear):
            return linear.quant_method.apply(linear, x.to(linear.weight.device)).cpu()


class _Size:
    """Answers `.item()` and `.data.item()` as the parameter would."""

    def __init__(self, parameter: Tensor) -> None:
        self._value = int(parameter.item())

    @property
    def data(self) -> "_Size":
        return self

    def item(self) -> int:
        return self._value
