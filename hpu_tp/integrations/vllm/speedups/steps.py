"""Marks the steps that `auto` traces."""

from hpu_tp.collectives.steps import mark_steps
from hpu_tp.integrations.vllm.hook_points import find
from hpu_tp.integrations.vllm.parts import Part


class ModelSteps(Part):
    name = "graph_breaks"
    subject = "the graph breaks"
    adapts_drafts = True

    def before_weights(self) -> None:
        logits_processor = find("vllm.model_executor.layers.logits_processor", "LogitsProcessor")
        mark_steps(self.model)
        # The runners call compute_logits, and with it the logits gather, outside the model's forward pass.
        for module in self.model.modules():
            if isinstance(module, logits_processor):
                mark_steps(module)
