"""The table of the plugin's parts."""

import functools

import msgspec

from hpu_tp.integrations.vllm import communicator, dispatch, metadata, minimax, moe_reduction, steps
from hpu_tp.integrations.vllm.hook_points import find
from hpu_tp.integrations.vllm.loading import Loading
from hpu_tp.integrations.vllm.parts import Part
from hpu_tp.settings import PREFIX, Settings


class _QkNorm(Part):
    subject = "the q/k norm"
    corrects_stock = adapts_drafts = True
    applied = None

    def before_weights(self) -> None:
        if find("vllm.distributed", "get_tp_group")().world_size > 1:
            self.applied = minimax.apply_qk_norm(self.model, self.vllm_config, self.settings)

    def describe(self) -> str:
        return f"The q/k norm is {self.applied.norm.strategy} in {self.applied.layers} layers." if self.applied else ""


class _RayVariables(Part):
    subject = "the variables of Ray workers"
    corrects_stock = True

    @classmethod
    def at_plugin_load(cls, settings: Settings) -> None:
        # Every Ray executor of every version copies the variables in this table to its workers.
        known_variables = find("vllm.envs", "environment_variables")
        for field in msgspec.structs.fields(Settings):
            known_variables[PREFIX + field.name.upper()] = functools.partial(getattr, settings, field.name)


# At each stage they run in this order. A plan is bound to the model as ModelSteps finds it.
PARTS: tuple[type[Part], ...] = (
    _RayVariables,
    communicator.Collectives,
    metadata.PackedBroadcast,
    moe_reduction.SingleMoeReduction,
    _QkNorm,
    steps.ModelSteps,
    dispatch.GroupedDispatch,
)


@functools.cache  # vLLM may load its plugins more than once.
def install(settings: Settings) -> None:
    Loading(settings, [part for part in PARTS if part.corrects_stock or settings.mode != "off"]).install()
