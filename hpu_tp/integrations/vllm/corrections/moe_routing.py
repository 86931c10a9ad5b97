"""vllm-gaudi routes by softmax, whatever the model asks for, unless the model puts its experts in groups."""

from hpu_tp.integrations.vllm import moe_block
from hpu_tp.integrations.vllm.hook_points import DeclinedError, WrongAnswersError
from hpu_tp.integrations.vllm.parts import Part


class MoeRouting(Part):
    name = "moe_routing"
    corrects_stock = True

    def after_loading(self) -> None:
        block = moe_block.blocks_of(self.model, self.vllm_config)[0]
        findings = moe_block.examine(block, self.vllm_config)
        routed_plainly = findings.routes_plainly
        if not routed_plainly:
            for layer in moe_block.expert_layers(self.model):
                layer.use_grouped_topk = True
                layer.num_expert_group = 1
                layer.topk_group = 1
            findings = moe_block.examine(block, self.vllm_config)

        if not findings.routes_plainly:
            raise WrongAnswersError(
                f"{type(block).__name__} does not choose or weigh its experts as MiniMax-M2 does, and hpu_tp cannot "
                "correct that: undo any edit to the routing"
            )
        if not findings.computes_own_experts:
            raise WrongAnswersError(
                "a rank does not compute exactly the experts that it holds, and hpu_tp cannot correct that: "
                "unset MAX_EXPERTS_PER_SLICE, or serve without --enable-expert-parallel"
            )
        if not findings.agrees_on_single_tokens:
            raise WrongAnswersError(
                f"{type(block).__name__} gives a token another result alone than in a batch, and hpu_tp cannot "
                "correct that: unset VLLM_HPU_MOE_GATHER, and undo any edit to the experts"
            )
        if routed_plainly:
            raise DeclinedError("each token reaches the right experts")

    def describe(self) -> str:
        return "It corrects the runner, which routes this model by softmax."
