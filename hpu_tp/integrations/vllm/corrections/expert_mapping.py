"""0.26.0 asks FusedMoE for the names of the experts' weights, though vLLM has made that method a function."""

from hpu_tp.integrations.vllm.hook_points import DeclinedError, find
from hpu_tp.integrations.vllm.parts import Part

_METHOD = "make_expert_params_mapping"


class ExpertMapping(Part):
    name = "expert_mapping"
    corrects_stock = True
    adapts_drafts = True

    def before_weights(self) -> None:
        for module in self.model.modules():
            try:
                getattr(module, "get_expert_mapping", list)()
            except AttributeError as error:
                if error.name == _METHOD:
                    setattr(error.obj, _METHOD, find("vllm.model_executor.layers.fused_moe", f"fused_moe_{_METHOD}"))
                    return
            except Exception:  # Any other error is the loader's to report, if it makes this call at all.
                continue
        raise DeclinedError("the model asks for no method that vLLM has removed")

    def describe(self) -> str:
        return "It corrects the stock model, which cannot load its experts on this vLLM."
