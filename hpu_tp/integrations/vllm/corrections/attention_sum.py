"""No release has this fault, but an edit easily brings it: the attention's output must be all-reduced exactly once."""

from typing import Any
from unittest.mock import patch

from torch import Tensor

from hpu_tp.integrations.vllm import attention, attention_probe, probing
from hpu_tp.integrations.vllm.hook_points import DeclinedError, WrongAnswersError
from hpu_tp.integrations.vllm.parts import Part


class AttentionSum(Part):
    name = "attention_sum"
    corrects_stock = True
    adapts_drafts = True

    def after_loading(self) -> None:
        layers = attention.layers_with_wide_norm(self.model)
        if not attention.has_sharded_norm(layers[0]):
            raise DeclinedError("the model's attention is not MiniMax-M2's")
        attention.require_known_build(layers)
        summed = self._how_summed(layers[0])
        if summed == "once":
            raise DeclinedError("the attention's output is all-reduced once")
        if summed == "otherwise":
            raise DeclinedError("the model changes the attention's output after its sum")
        if summed == "twice":
            for layer in layers:
                layer.o_proj.reduce_results = False
        if self._how_summed(layers[0]) != "once":
            raise WrongAnswersError(
                f"the output of {type(layers[0]).__name__} is {summed} all-reduced, and hpu_tp cannot correct that: "
                "undo any edit to it, or use --tensor-parallel-size 1"
            )

    def _how_summed(self, layer: Any) -> probing.Summed:
        group = probing.tensor_parallel_group()

        def output(leading: tuple[int, ...]) -> Tensor:
            return probing.rows_on_host(attention_probe.Probe(layer, leading).run(real_step="o_proj"))

        def observe() -> tuple[Tensor, Tensor]:
            with probing.forward_context(self.vllm_config, tokens=8), probing.plain_collectives():
                with patch.object(group, "all_reduce", lambda x: x):
                    share = probing.in_its_layout(output, 1, 8)
                return share, probing.in_its_layout(output, 1, 8)

        shares, outputs = zip(*probing.on_each_rank(observe, group), strict=True)
        if probing.is_close(shares[0], shares[1], tolerance=0.05):
            raise DeclinedError("the attention's output is summed without vLLM's all-reduce")
        return probing.how_summed(shares, outputs)

    def describe(self) -> str:
        return "It corrects the model, which all-reduces the attention's output twice."
