"""Corrects two faults in the MoE blocks of vllm-gaudi's MiniMax-M2."""

import sys
from typing import Any

from hpu_tp.integrations.vllm.hook_points import find
from hpu_tp.integrations.vllm.parts import Part

_MAPPING = "make_expert_params_mapping"
_REDUCTION = {"experts", "tp_size", "tensor_model_parallel_all_reduce"}
# A forward pass that uses no other name has nothing to reduce but the experts' output.
_ROUTING = {"shape", "view", "gate", "to", "torch", "float32"}


class ExpertMapping(Part):
    """0.24.0 and 0.26.0 ask FusedMoE for the names of the experts' weights, though vLLM has made it a function."""

    subject = "the loading of the experts"
    corrects_stock = adapts_drafts = True
    _corrected = False

    def before_weights(self) -> None:
        for kind in {type(module) for module in self.model.modules()}:
            factory = getattr(sys.modules.get(kind.__module__), "FusedMoE", None)
            asks = {"FusedMoE", _MAPPING} <= _names_in(getattr(kind, "get_expert_mapping", None))
            if asks and factory and not hasattr(factory, _MAPPING):
                setattr(factory, _MAPPING, find("vllm.model_executor.layers.fused_moe", f"fused_moe_{_MAPPING}"))
                self._corrected = True

    def describe(self) -> str:
        return "It corrects the stock model, which cannot load its experts on this vLLM." * self._corrected


class SingleMoeReduction(Part):
    """0.21.0 all-reduces what the experts have already reduced."""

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


def _names_in(function: Any) -> set[str]:
    return set(getattr(getattr(function, "__code__", None), "co_names", ()))


def _reduces_twice(block: Any) -> bool:
    names = _names_in(type(block).forward)
    if names - _ROUTING != _REDUCTION or getattr(block, "tp_size", 1) == 1:
        return False
    # Up to vLLM 0.19 a model could ask its experts for partial sums. Since then their runner always reduces.
    experts = block.experts
    always = hasattr(getattr(experts, "runner", experts), "_maybe_reduce_final_output")
    return getattr(experts, "reduce_results", always)
