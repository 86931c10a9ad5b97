"""0.21.0 all-reduces what the experts have already reduced."""

from hpu_tp.integrations.vllm import moe_block
from hpu_tp.integrations.vllm.hook_points import DeclinedError, WrongAnswersError
from hpu_tp.integrations.vllm.parts import Part

_FAULTS = {
    "never": "is never all-reduced",
    "twice": "is all-reduced twice",
    "otherwise": "is not the sum of its experts' results",
}


class SingleMoeReduction(Part):
    name = "moe_reduction"
    corrects_stock = True

    def after_loading(self) -> None:
        self._blocks = moe_block.blocks_of(self.model, self.vllm_config)
        summed = moe_block.examine(self._blocks[0], self.vllm_config).summed
        if summed == "once":
            raise DeclinedError("the experts' output is all-reduced once")
        if summed == "twice":
            for block in self._blocks:
                block.tp_size = 1  # Once the block is built, this decides only whether it all-reduces.
        # A sum that is missing here may be made later in the layer, so adding one could do harm.
        if moe_block.examine(self._blocks[0], self.vllm_config).summed != "once":
            raise WrongAnswersError(
                f"the output of {type(self._blocks[0]).__name__} {_FAULTS[summed]}, and hpu_tp cannot correct that: "
                "undo any edit to it, and use the vLLM that this vllm-gaudi was released for"
            )

    def describe(self) -> str:
        return f"It corrects the stock model, which all-reduces the output of {len(self._blocks)} MoE blocks twice."
