"""Corrects faults in the MoE blocks of vllm-gaudi's MiniMax-M2."""

import functools
import sys
from typing import Any

from hpu_tp import bridge
from hpu_tp.integrations.vllm.hook_points import find, require_parameters
from hpu_tp.integrations.vllm.parts import Part

_SPLITS = "use_sequence_parallel_moe"
_MAPPING = "make_expert_params_mapping"
_REDUCTION = {"experts", "tp_size", "tensor_model_parallel_all_reduce"}
# A forward pass that uses no other name has nothing to reduce but the experts' output.
_ROUTING = {"shape", "view", "gate", "to", "torch", "float32"}


class ExpertMapping(Part):
    """0.26.0 asks FusedMoE for the names of the experts' weights, though vLLM has made it a function."""

    name = "expert_mapping"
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

    name = "moe_reduction"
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


class DispatchBuffers(Part):
    """With tensor, data and expert parallelism, lazy mode sizes them as if every model split its tokens among ranks."""

    name = "dispatch_buffers"
    subject = "the buffers of the expert dispatch"
    corrects_stock = True
    _corrected = False

    def before_weights(self) -> None:
        parallel = self.vllm_config.parallel_config
        buffers: Any = getattr(sys.modules.get("vllm_gaudi.v1.worker.hpu_dp_utils"), "HPUDPMetadata", None)
        make: Any = getattr(buffers, "make", None)
        if bridge.state() is bridge.State.EAGER or _SPLITS not in _names_in(make) or not getattr(parallel, _SPLITS):
            return
        experts: list[Any] = [module.moe_config for module in self.model.modules() if hasattr(module, "moe_config")]
        if parallel.data_parallel_size > 1 and experts and not any(each.is_sequence_parallel for each in experts):
            require_parameters(make, "vllm_config", "num_tokens")
            buffers.make = staticmethod(functools.partial(_for_whole_batches, make))
            self._corrected = True

    def describe(self) -> str:
        return "It corrects the runner, whose buffers for the experts' output are too small." * self._corrected


def _for_whole_batches(make: Any, vllm_config: Any, num_tokens: int) -> Any:
    parallel = _Amended(vllm_config.parallel_config, {_SPLITS: False})
    return make(_Amended(vllm_config, {"parallel_config": parallel}), num_tokens)


class _Amended:
    def __init__(self, original: Any, changes: dict[str, Any]) -> None:
        vars(self).update(changes, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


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
