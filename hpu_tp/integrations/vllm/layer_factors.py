"""Makes the q/k factors of a model's attention layers, and keeps them true to the weights."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hpu_tp.collectives.stock import Stock
from hpu_tp.errors import HpuTpError
from hpu_tp.integrations.vllm import probing, qkv_layers
from hpu_tp.integrations.vllm.hook_points import DeclinedError
from hpu_tp.models.qk_factor import FP8, QkFactor, fill
from hpu_tp.models.qk_norm import QkNorm


class LayerFactors:
    """Building it runs each factor once, so that what this device cannot do shows before any collective."""

    def __init__(self, layers: Sequence[Any], norm: QkNorm) -> None:
        self._layers = layers
        self._norm = norm
        self._group = probing.tensor_parallel_group()
        first = layers[0]
        weight = first.q_norm.weight
        try:
            self._sample = probing.noise(8, first.qkv_proj.input_size).to(weight.dtype).to(weight.device)
            with self._undisturbed():
                self._roundings = [qkv_layers.rounding_of(layer.qkv_proj, self._sample) for layer in layers]
                self._factors = list(map(self._empty_factor, layers, self._roundings))
        except Exception as error:
            kind = type(first.qkv_proj).__name__
            raise DeclinedError(f"its factor does not run with {kind} ({probing.first_line(error)})") from error
        self.nbytes = sum(factor.nbytes for factor in self._factors)

    def fill(self) -> str | None:
        """Call it on all ranks. Returns why the factors cannot be used, if they cannot."""
        linears = [layer.qkv_proj for layer in self._layers]
        projections = list(map(qkv_layers.projection, linears, self._roundings))
        self._projected_sample = self._project_sample()
        with self._undisturbed():
            # These collectives are no part of a step, so no plan should have to know them.
            return fill(self._factors, projections, self._norm, Stock(self._group.device_group))

    def attach(self) -> None:
        for layer, rounding, factor in zip(self._layers, self._roundings, self._factors, strict=True):
            layer.rounding = rounding
            layer.qk_factor = factor

    def follow_weights(self) -> None:
        """Fills the factors again if q or k has changed on any rank. It waits for the device."""
        is_unchanged = torch.equal(self._project_sample(), self._projected_sample)
        if all(probing.on_each_rank(lambda: is_unchanged, self._group)):
            return
        # Graphs have been captured with the factors in them, so it is too late for the fused norm.
        if misfit := self.fill():
            raise HpuTpError(f"with the new weights, {misfit}: check them, or restart with HPU_TP_QK_NORM=fused")

    def _project_sample(self) -> Tensor:
        width = sum(self._norm.own_widths)
        with self._undisturbed():
            return torch.stack([layer.qkv_proj(self._sample)[0] for layer in self._layers]).cpu()[..., :width]

    def _empty_factor(self, layer: Any, rounding: qkv_layers.Rounding) -> QkFactor:
        x = self._sample
        values, scale = rounding(layer.qkv_proj, x)
        fp8 = values.dtype == FP8 and x.device.type == "hpu"
        with torch.inference_mode(False):  # Its buffers are as ordinary as the model's own.
            factor = QkFactor(self._norm, x.shape[1], x.dtype, fp8=fp8, has_bias=layer.qkv_proj.bias is not None)
            factor.to(x.device)
        torch.cat(factor(values, scale)).cpu()
        return factor

    @contextlib.contextmanager
    def _undisturbed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(probing.undisturbed(layer.qkv_proj))
            yield
