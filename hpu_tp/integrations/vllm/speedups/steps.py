"""Marks the steps that `auto` traces."""

from hpu_tp import bridge
from hpu_tp.collectives.breaks import AutoBreaks
from hpu_tp.collectives.steps import mark_steps
from hpu_tp.integrations.vllm.communicator import of_tensor_parallel_group
from hpu_tp.integrations.vllm.hook_points import DeclinedError, find
from hpu_tp.integrations.vllm.parts import Part
from hpu_tp.plans import gate
from hpu_tp.settings import Settings


class ModelSteps(Part):
    name = "graph_breaks"
    adapts_drafts = True

    def before_weights(self) -> None:
        """Plans and traces need the marks too, so every model gets them."""
        logits_processor = find("vllm.model_executor.layers.logits_processor", "LogitsProcessor")
        mark_steps(self.model)
        # The runners call compute_logits, and with it the logits gather, outside the model's forward pass.
        for module in self.model.modules():
            if isinstance(module, logits_processor):
                mark_steps(module)

    def after_loading(self) -> None:
        judged_breaks(self.settings)

    def describe(self) -> str:
        return "A collective takes 1 launch instead of 2, wherever its break can go."


def judged_breaks(settings: Settings) -> AutoBreaks:
    """Those of the tensor-parallel group. It declines if no break can go."""
    if settings.mode != "auto":
        raise DeclinedError(f"the mode is {settings.mode}")
    if bridge.state() is not bridge.State.LAZY_COLLECTIVES:
        raise DeclinedError("only lazy mode with lazy collectives has breaks to remove")
    communicator = of_tensor_parallel_group()
    if communicator is None or not isinstance(communicator.hpu_tp.breaks, AutoBreaks):
        raise DeclinedError("no tensor-parallel collective goes through hpu_tp")
    if refusal := gate.breaks_refusal():
        raise DeclinedError(refusal)
    return communicator.hpu_tp.breaks
