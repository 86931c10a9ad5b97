"""The table of the plugin's parts."""

import functools

import msgspec

from hpu_tp.integrations.vllm import communicator, plan, progress
from hpu_tp.integrations.vllm.corrections import (
    attention_sum,
    dispatch_buffers,
    expert_mapping,
    expert_range,
    k_norm_shards,
    moe_reduction,
    moe_routing,
    ngram_drafts,
    preemption,
    prompt_logprobs,
    shared_prefixes,
    whole_qk_norm,
)
from hpu_tp.integrations.vllm.corrections.sampling.part import OwnSettings
from hpu_tp.integrations.vllm.hook_points import DeclinedError, find
from hpu_tp.integrations.vllm.loading import Loading
from hpu_tp.integrations.vllm.parts import Part
from hpu_tp.integrations.vllm.speedups import (
    block_fp8,
    decode_inputs,
    dispatch,
    expert_overload,
    graph_key,
    layer_breaks,
    metadata,
    qk_norm,
    replay,
    router,
    stacked_experts,
    steps,
    top_k,
)
from hpu_tp.settings import PREFIX, Settings


class _RayVariables(Part):
    name = "ray_variables"
    corrects_stock = True

    @classmethod
    def at_plugin_load(cls, settings: Settings) -> None:
        # Every Ray executor of every version copies the variables in this table to its workers.
        known_variables = find("vllm.envs", "environment_variables")
        for field in msgspec.structs.fields(Settings):
            known_variables[PREFIX + field.name.upper()] = functools.partial(getattr, settings, field.name)

    def before_weights(self) -> None:
        if self.vllm_config.parallel_config.distributed_executor_backend != "ray":
            raise DeclinedError("Ray does not start the workers")

    def describe(self) -> str:
        return "Ray's workers get the HPU_TP_* variables."


# At each stage they run in this order. A plan is bound to the model as ModelSteps finds it.
PARTS: tuple[type[Part], ...] = (
    _RayVariables,
    plan.PlanInForce,
    communicator.Collectives,
    metadata.PackedBroadcast,
    expert_mapping.ExpertMapping,
    expert_range.ExpertRange,
    moe_routing.MoeRouting,
    moe_reduction.SingleMoeReduction,
    dispatch_buffers.DispatchBuffers,
    k_norm_shards.KNormShards,
    whole_qk_norm.WholeQkNorm,
    attention_sum.AttentionSum,
    preemption.ResumedRequests,
    prompt_logprobs.PromptLogprobs,
    shared_prefixes.SharedPrefixes,
    OwnSettings,
    ngram_drafts.NgramDrafts,
    qk_norm.ChosenQkNorm,
    steps.ModelSteps,
    layer_breaks.LayerBreaks,
    router.OneGroupRouter,
    expert_overload.ExpertOverload,
    stacked_experts.StackedExperts,
    replay.DecodeReplay,
    dispatch.GroupedDispatch,
    block_fp8.BlockFp8Sizes,
    graph_key.KvGraphKey,
    top_k.TopKWithoutSort,
    decode_inputs.ArrayDecodeInputs,
    progress.WatchedSteps,
)


@functools.cache  # vLLM may load its plugins more than once.
def install(settings: Settings) -> None:
    Loading(settings, PARTS).install()
