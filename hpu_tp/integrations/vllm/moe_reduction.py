"""Corrects an MoE block that all-reduces what its experts have already reduced, as vllm-gaudi 0.21.0's does."""

from typing import Any

from hpu_tp.integrations.vllm.parts import Part

_REDUCTION = {"experts", "tp_size", "tensor_model_parallel_all_reduce"}
# A forward pass that uses no other name has nothing to reduce but the experts' output.
_ROUTING = {"shape", "view", "gate", "to", "torch", "float32"}


class SingleMoeReduction(Part):
    subject = "the MoE blocks"
    corrects_stock = adapts_drafts = True
    _corrected = 0

    def before_weights(self) -> None:
        blocks = [module for module in self.model.modules() if _reduces_twice(module)]
        for block in blocks:
            vars(block)["tp_size"] = 1  # Once the block is built, this decides only whether it all-reduces.
        self._corrected = len(blocks)

    def describe(self) -> str:
        if not self._corrected:
            return ""
        return f"It corrects the stock model, which all-reduces the output of {self._corrected} MoE blocks twice."


def _reduces_twice(block: Any) -> bool:
    names = set(getattr(getattr(type(block).forward, "__code__", None), "co_names", ()))
    if names - _ROUTING != _REDUCTION or getattr(block, "tp_size", 1) == 1:
        return False
    # Up to vLLM 0.19 a model could ask its experts for partial sums. Since then their runner always reduces.
    experts = block.experts
    always = hasattr(getattr(experts, "runner", experts), "_maybe_reduce_final_output")
    return getattr(experts, "reduce_results", always)
