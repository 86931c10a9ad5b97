"""vllm-gaudi takes a rank's first expert to be its rank times its count, which holds only if all counts are equal."""

from typing import Any

from hpu_tp.integrations.vllm import moe_block
from hpu_tp.integrations.vllm.hook_points import DeclinedError, WrongAnswersError
from hpu_tp.integrations.vllm.parts import Part


class ExpertRange(Part):
    name = "expert_range"
    corrects_stock = True
    adapts_drafts = True

    def after_loading(self) -> None:
        layers = [layer for layer in moe_block.expert_layers(self.model) if _has_range(layer)]
        # Rank 0, which reports, always has the right range. So ask what holds for all ranks.
        uneven = [layer for layer in layers if layer.global_num_experts % layer.moe_config.ep_size]
        if not uneven:
            raise DeclinedError("no rank has more experts than another")
        for layer in uneven:
            own = moe_block.own_experts(layer)
            if own != list(range(own[0], own[-1] + 1)):
                raise WrongAnswersError(
                    "vllm-gaudi needs a rank's experts to be neighbours: use --expert-placement-strategy linear"
                )
            layer.moe_op.experts_min = own[0]
            layer.moe_op.experts_max = own[-1]

    def describe(self) -> str:
        return "It gives each rank's op the range of its own experts, whose count the ranks do not divide."


def _has_range(layer: Any) -> bool:
    return getattr(layer, "expert_map", None) is not None and hasattr(layer.moe_op, "experts_min")
